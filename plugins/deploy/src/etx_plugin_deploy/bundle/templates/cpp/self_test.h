// Read stored tensors, and compare outputs with them.
#pragma once

#include <complex>
#include <cstdio>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "program.h"

namespace etx {

// A file of raw, little-endian values.
template <typename T>
Tensor<T> read_tensor(const std::string& path, Shape shape) {
  const std::vector<char> content = read_file(path);
  const std::size_t bytes = std::accumulate(shape.begin(), shape.end(), sizeof(T), std::multiplies<std::size_t>());
  if (content.size() != bytes) throw std::runtime_error(path + " must have " + std::to_string(bytes) + " bytes");
  return Output{shape, content.data(), bytes}.copy<T>();
}

inline std::uint32_t crc32(const std::vector<char>& content) {
  std::uint32_t table[256], sum = ~0u;
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = (table[byte] >> 1) ^ (table[byte] & 1 ? 0xEDB88320 : 0);
  }
  for (const unsigned char byte : content) sum = table[(sum ^ byte) & 0xFF] ^ (sum >> 8);
  return ~sum;
}

class SelfTest {
 public:
  bool has_failed = false;

  void expect(bool is_right, const std::string& what) {
    std::printf("%s  %s\n", is_right ? "ok    " : "FAILED", what.c_str());
    has_failed |= !is_right;
  }

  // Values that are not finite must be the same, and those that stand for a mask count as no signal.
  template <typename T>
  void expect_near(const std::string& name, const Tensor<T>& got, const Tensor<T>& wanted, double floor, double zero) {
    if (got.shape != wanted.shape) return expect(false, name + " has another shape");
    double signal = 0, noise = 0;
    for (std::size_t index = 0; index < wanted.values.size(); ++index) {
      const auto a = widened(got.values[index]) - zero, b = widened(wanted.values[index]) - zero;
      if (std::abs(b) < kHuge) {
        signal += std::norm(b);
        noise += std::norm(a - b);
      } else if (b != b ? a == a : !(std::abs(a) >= kHuge && (a.real() < 0) == (b.real() < 0))) {
        noise = INFINITY;
      }
    }
    const double sqnr = noise == 0 ? INFINITY : 10 * std::log10(signal / noise);
    char figures[64];
    std::snprintf(figures, sizeof figures, ": SQNR %.1f dB (floor %g dB)", sqnr, floor);
    expect(sqnr >= floor, name + (noise == 0 ? ": the same" : figures));
  }

  template <typename T>
  void expect_equal(const std::string& name, const Tensor<T>& got, const Tensor<T>& wanted, double least_share) {
    if (got.shape != wanted.shape) return expect(false, name + " has another shape");
    const std::size_t count = wanted.values.size();
    std::size_t equal = 0;
    for (std::size_t index = 0; index < count; ++index) equal += got.values[index] == wanted.values[index];
    expect(equal >= least_share * count, name + ": " + std::to_string(equal) + " of " + std::to_string(count) + " equal");
  }

 private:
  static constexpr double kHuge = 1e30;

  template <typename T>
  static std::complex<double> widened(T value) { return static_cast<double>(value); }
  template <typename T>
  static std::complex<double> widened(std::complex<T> value) { return value; }
};

}  // namespace etx
