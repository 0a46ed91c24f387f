// Firmware as a user would write it, in nothing but the memory that the headers of test_bundles.py's program name.
#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/runtime.h>

#include <cstdio>
#include <cstring>

#include "model_3_little_std_program.h"
#include "model_3_little_std_self_test.h"

#define MACRO(name) MODEL_3_LITTLE_STD_##name
using namespace executorch::runtime;
using executorch::aten::TensorImpl;

template <size_t kPlanned, size_t kRecords>
struct Loaded {
  alignas(MACRO(ALIGNMENT)) uint8_t planned[kPlanned], records[kRecords];
  Span<uint8_t> buffer{planned, kPlanned};
  HierarchicalAllocator buffers{{&buffer, 1}};
  MemoryAllocator allocator{kRecords, records};
  MemoryManager memory{&allocator, &buffers};
  Method method;

  Loaded(Program& program, const char* name) : method(std::move(program.load_method(name, &memory).get())) {}
};

int execute(const model_3_little_std_call* call, const void** outputs, void* methods) {
  Method& method = *static_cast<Method**>(methods)[std::strcmp(call->method, MACRO(NEW_METHOD_NAME)) != 0];
  for (size_t index = 0; index < call->input_count; ++index) {
    const model_3_little_std_vector& input = call->inputs[index];
    uint8_t order[] = {0, 1};
    TensorImpl tensor(executorch::aten::ScalarType(input.type), input.rank, const_cast<int32_t*>(input.shape),
                      const_cast<void*>(input.values), order);
    if (method.set_input(executorch::aten::Tensor(&tensor), index) != Error::Ok) return 1;
  }
  if (method.execute() != Error::Ok) return 1;
  for (size_t index = 0; index < call->output_count; ++index) {
    outputs[index] = method.get_output(index).toTensor().const_data_ptr();
  }
  return 0;
}

int main() {
  static_assert(MACRO(NEW_METHOD_PLANNED_BUFFERS) == 1 && MACRO(RESET_METHOD_PLANNED_BUFFERS) == 1);
  runtime_init();
  executorch::extension::BufferDataLoader loader(model_3_little_std_program, MACRO(PROGRAM_BYTES));
  Program program = std::move(Program::load(&loader).get());
  Loaded<MACRO(NEW_METHOD_PLANNED_BYTES), MACRO(NEW_METHOD_ALLOCATOR_BYTES)> first(program, MACRO(NEW_METHOD_NAME));
  Loaded<MACRO(RESET_METHOD_PLANNED_BYTES), MACRO(RESET_METHOD_ALLOCATOR_BYTES)> second(program, "reset");
  Method* methods[] = {&first.method, &second.method};
  for (int turn = 0; turn < 2; ++turn) std::printf("%d%c", model_3_little_std_self_test(execute, methods), 0);
  for (const char* label : model_3_little_std_labels) std::printf("%s%c", label, 0);
}
