#include "program.h"

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/platform/platform.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <map>
#include <stdexcept>

#include "phone_settings.h"

namespace etx {
namespace {

using ::executorch::extension::Module;
using ::executorch::runtime::Error;

// XNNPACK reads a little past the end of a tensor.
constexpr std::size_t kPadding = 128;

void check(Error error, const std::string& what) {
  if (error != Error::Ok) throw std::runtime_error(what + ": " + to_string(error));
}

void check_shape(const Input& input, std::map<int, int>& steps) {
  bool fits = input.shape.size() == input.axes.size();
  std::size_t count = 1;
  std::string expected, given;
  for (std::size_t index = 0; index < input.axes.size(); ++index) {
    const Axis axis = input.axes[index];
    expected += (index ? ", " : "") + std::to_string(axis.min) + (axis.group ? ".." + std::to_string(axis.max) : "");
    if (!fits) continue;
    const int size = input.shape[index], step = (size - axis.min) / axis.step;
    fits = axis.min <= size && size <= axis.max && (size - axis.min) % axis.step == 0;
    if (fits && axis.group && steps.emplace(axis.group, step).first->second != step) {
      throw std::runtime_error("Axis " + std::to_string(index) + " of " + input.name + " must vary with another");
    }
    count *= size;
  }
  for (const int size : input.shape) given += (given.empty() ? "" : ", ") + std::to_string(size);
  if (!fits || count != input.count) {
    throw std::runtime_error("Input " + std::string(input.name) + ": expected [" + expected + "], but got [" + given +
                             "] with " + std::to_string(input.count) + " values");
  }
}

}  // namespace

struct Program::Loaded {
  std::string path;
  std::vector<std::string> methods;
  bool shares_state;
  std::unique_ptr<Module> module;
  std::vector<std::vector<char>> inputs;
};

Program::Program(std::string path, std::vector<std::string> methods, bool shares_state)
    : loaded_(new Loaded{path, methods, shares_state, nullptr, {}}) {
  reset();
}

Program::Program(Program&&) noexcept = default;
Program::~Program() = default;

void Program::reset() {
  auto& [path, methods, shares_state, module, inputs] = *loaded_;
  module.reset();
  module = std::make_unique<Module>(path, Module::LoadMode::Mmap, nullptr, nullptr, nullptr, shares_state);
  check(use_phone_settings(), "XNNPACK could not be set up");
  check(module->load(::executorch::runtime::Program::Verification::InternalConsistency), path + " could not be loaded");
  // Loading a method sets the state that it shares to its initial value, so all are loaded before any is called.
  for (const std::string& method : methods) check(module->load_method(method), method + " could not be loaded");
}

std::vector<Output> Program::execute(const std::string& method, const std::vector<Input>& inputs,
                                     const std::vector<int>& output_types) {
  std::map<int, int> steps;
  std::vector<::executorch::extension::TensorPtr> tensors;
  std::vector<::executorch::runtime::EValue> values;
  loaded_->inputs.resize(inputs.size());
  for (const Input& input : inputs) {
    check_shape(input, steps);
    std::vector<char>& copy = loaded_->inputs[tensors.size()];
    copy.resize(input.bytes + kPadding);
    std::copy_n(static_cast<const char*>(input.values), input.bytes, copy.data());
    tensors.push_back(::executorch::extension::from_blob(copy.data(), input.shape, ::executorch::aten::ScalarType(input.type)));
    values.emplace_back(*tensors.back());
  }
  const auto results = loaded_->module->execute(method, values);
  check(results.error(), method + " failed");
  std::vector<Output> outputs;
  for (std::size_t index = 0; index < std::min(results->size(), output_types.size()); ++index) {
    if (!results->at(index).isTensor()) break;
    const auto& tensor = results->at(index).toTensor();
    if (int(tensor.scalar_type()) != output_types[index]) break;
    if (!std::is_sorted(tensor.dim_order().begin(), tensor.dim_order().end())) break;
    outputs.push_back({{tensor.sizes().begin(), tensor.sizes().end()}, tensor.const_data_ptr(), tensor.nbytes()});
  }
  if (outputs.size() != output_types.size() || outputs.size() != results->size()) {
    throw std::runtime_error(method + " has other outputs than this wrapper: bundle the program again");
  }
  return outputs;
}

void log_only_errors() {
  const auto log = [](et_timestamp_t, et_pal_log_level_t level, const char*, const char*, size_t, const char* message,
                      size_t) {
    if (level == et_pal_log_level_t::kError || level == et_pal_log_level_t::kFatal) std::fprintf(stderr, "%s\n", message);
  };
  ::executorch::runtime::register_pal(::executorch::runtime::PalImpl::create(log, __FILE__));
}

std::vector<char> read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path + " could not be read");
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string folder_with(const std::string& file, const std::string& folder) {
  return std::ifstream(folder + "/" + file) ? folder + "/" : "./";
}

}  // namespace etx
