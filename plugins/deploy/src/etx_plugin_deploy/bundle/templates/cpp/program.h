// Tensors, and a loaded ExecuTorch program. model.h is the typed class on top of it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

namespace etx {

using Shape = std::vector<std::int32_t>;

// The values are row-major.
template <typename T>
struct Tensor {
  Shape shape;
  std::vector<T> values;
};

// How an integer input or output stands for the model's floats.
struct Quantization {
  float scale;
  std::int64_t zero_point, min, max;

  std::int64_t quantize(float value) const {
    return std::int64_t(std::clamp<double>(std::nearbyint(value * (1 / scale)) + zero_point, min, max));
  }
  float dequantize(std::int64_t value) const { return (value - zero_point) * scale; }
};

// The sizes that an axis may have. Axes of one group above 0 step together.
struct Axis {
  std::int32_t min, max, step, group;
};

// `type` is the number of an executorch::aten::ScalarType.
struct Input {
  template <typename T>
  Input(const char* name, int type, std::vector<Axis> axes, const Tensor<T>& tensor)
      : name(name), type(type), axes(axes), shape(tensor.shape), values(tensor.values.data()),
        count(tensor.values.size()), bytes(count * sizeof(T)) {}

  const char* name;
  int type;
  std::vector<Axis> axes;
  Shape shape;
  const void* values;
  std::size_t count, bytes;
};

// It lies in the program's memory, until the next call.
struct Output {
  Shape shape;
  const void* values;
  std::size_t bytes;

  template <typename T>
  Tensor<T> copy() const {
    Tensor<T> tensor{shape, std::vector<T>(bytes / sizeof(T))};
    if (bytes) std::memcpy(static_cast<void*>(tensor.values.data()), values, bytes);
    return tensor;
  }
};

// It throws std::runtime_error, and is not for several threads at once.
class Program {
 public:
  Program(std::string path, std::vector<std::string> methods, bool shares_state);
  Program(Program&&) noexcept;
  ~Program();

  std::vector<Output> execute(const std::string& method, const std::vector<Input>& inputs,
                              const std::vector<int>& output_types);
  // Loads the methods again, which puts their state back.
  void reset();

 private:
  struct Loaded;
  std::unique_ptr<Loaded> loaded_;
};

// ExecuTorch also logs what is no fault. This is for the whole process.
void log_only_errors();

std::vector<char> read_file(const std::string& path);

// `folder` if it has `file`, and else the working folder, as on a device. It ends in a slash.
std::string folder_with(const std::string& file, const std::string& folder);

}  // namespace etx
