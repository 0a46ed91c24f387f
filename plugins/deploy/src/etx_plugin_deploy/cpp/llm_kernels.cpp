// Plain kernels for the three operators of ExecuTorch that language models use.
//
// Android's and iOS's libraries have ExecuTorch's own, and so has a build with EXECUTORCH_BUILD_KERNELS_LLM: leave this
// file out there. The wheel has them only in a library that needs Python and PyTorch.
//
// Every tensor has the axes batch, position, head and width.
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

namespace {

using ::executorch::aten::ScalarType;
using ::executorch::aten::Tensor;
using ::executorch::runtime::Error;
using ::executorch::runtime::EValue;
using ::executorch::runtime::Kernel;
using ::executorch::runtime::KernelRuntimeContext;
using Arguments = ::executorch::runtime::Span<EValue*>;

bool is_row_major(const Tensor& tensor, int rank) {
  return tensor.dim() == rank && std::is_sorted(tensor.dim_order().begin(), tensor.dim_order().end());
}

// Each position of `value` goes to its slot of `cache`: that in `slots`, or else the next from `start` on.
bool write_cache(const Tensor& value, const Tensor& cache, int64_t start, const Tensor* slots) {
  if (!is_row_major(value, 4) || !is_row_major(cache, 4) || value.scalar_type() != cache.scalar_type()) return false;
  if (value.size(0) != cache.size(0) || value.size(2) != cache.size(2) || value.size(3) != cache.size(3)) return false;
  const int64_t rows = value.size(0) * value.size(1), count = value.size(1);
  if (slots && (!is_row_major(*slots, 2) || slots->scalar_type() != ScalarType::Long || slots->numel() != rows)) {
    return false;
  }
  if (!slots && (start < 0 || start > cache.size(1) - count)) return false;
  const size_t bytes = value.size(2) * value.size(3) * value.element_size();
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t slot = slots ? slots->const_data_ptr<int64_t>()[row] : start + row % count;
    if (slot < 0 || slot >= cache.size(1)) return false;
    char* place = cache.mutable_data_ptr<char>() + (row / count * cache.size(1) + slot) * bytes;
    std::memcpy(place, value.const_data_ptr<char>() + row * bytes, bytes);
  }
  return true;
}

// With no mask it reads the keys up to the last query's position, causal or not.
bool attend(Arguments arguments) {
  const Tensor query = arguments[0]->toTensor(), keys = arguments[1]->toTensor(), values = arguments[2]->toTensor();
  const int64_t start = arguments[3]->toInt();
  const Tensor* mask = arguments[4]->isNone() ? nullptr : &arguments[4]->toTensor();
  const bool is_causal = arguments[6]->toBool();
  const Tensor result = arguments[8]->toTensor();
  for (const Tensor* tensor : {&query, &keys, &values, &result}) {
    if (!is_row_major(*tensor, 4) || tensor->scalar_type() != ScalarType::Float) return false;
  }
  const int64_t count = query.size(1), heads = query.size(2), width = query.size(3), slots = keys.size(1);
  const int64_t length = mask ? slots : start + count;
  if (keys.sizes() != values.sizes() || keys.size(0) != query.size(0) || keys.size(3) != width) return false;
  if (start < 0 || length > slots || keys.size(2) == 0 || heads % keys.size(2)) return false;
  if (mask && (is_causal || !is_row_major(*mask, 2) || mask->scalar_type() != ScalarType::Float)) return false;
  if (mask && (mask->size(0) != count || mask->size(1) != slots)) return false;
  if (::executorch::runtime::resize_tensor(result, query.sizes()) != Error::Ok) return false;

  const float scale = arguments[7]->isNone() ? 1 / std::sqrt(width) : arguments[7]->toDouble();
  const float nothing = -std::numeric_limits<float>::infinity();
  const int64_t step = keys.size(2) * width;
  std::vector<float> scores(length);
  for (int64_t row = 0; row < query.size(0) * count * heads; ++row) {
    const int64_t head = row % heads, position = row / heads % count, batch = row / heads / count;
    const int64_t first = batch * slots * step + head / (heads / keys.size(2)) * width;
    const int64_t seen = is_causal ? start + position + 1 : length;
    const float* own = query.const_data_ptr<float>() + row * width;
    float highest = nothing, total = 0;
    for (int64_t slot = 0; slot < seen; ++slot) {
      const float* key = keys.const_data_ptr<float>() + first + slot * step;
      float product = 0;
      for (int64_t index = 0; index < width; ++index) product += own[index] * key[index];
      scores[slot] = product * scale + (mask ? mask->const_data_ptr<float>()[position * slots + slot] : 0);
      highest = std::max(highest, scores[slot]);
    }
    for (int64_t slot = 0; slot < seen; ++slot) total += scores[slot] = std::exp(scores[slot] - highest);
    float* sum = result.mutable_data_ptr<float>() + row * width;
    std::fill_n(sum, width, 0.0f);
    for (int64_t slot = 0; slot < seen && highest != nothing; ++slot) {
      const float* value = values.const_data_ptr<float>() + first + slot * step;
      for (int64_t index = 0; index < width; ++index) sum[index] += scores[slot] / total * value[index];
    }
  }
  return true;
}

void fail_unless(bool is_done, KernelRuntimeContext& context) {
  if (!is_done) context.fail(Error::InvalidArgument);
}

void update_cache(KernelRuntimeContext& context, Arguments given) {
  fail_unless(write_cache(given[0]->toTensor(), given[1]->toTensor(), given[2]->toInt(), nullptr), context);
}

void update_cache_with_indices(KernelRuntimeContext& context, Arguments given) {
  fail_unless(write_cache(given[0]->toTensor(), given[1]->toTensor(), 0, &given[3]->toTensor()), context);
}

void custom_sdpa(KernelRuntimeContext& context, Arguments given) { fail_unless(attend(given), context); }

const Kernel kKernels[] = {
    Kernel("llama::update_cache.out", update_cache),
    Kernel("llama::update_cache_with_indices.out", update_cache_with_indices),
    Kernel("llama::custom_sdpa.out", custom_sdpa),
};

const bool kRegistered = [] {
  const auto present = ::executorch::runtime::get_registered_kernels();
  for (const Kernel& kernel : kKernels) {
    const auto is_same = [&](const Kernel& other) { return !std::strcmp(other.name_, kernel.name_); };
    if (std::none_of(present.begin(), present.end(), is_same)) (void)::executorch::runtime::register_kernel(kernel);
  }
  return true;
}();

}  // namespace
