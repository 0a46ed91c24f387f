// Turns XNNPACK's weight cache on or off, in the process that loads this beside ExecuTorch's Python bindings.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/backend/options.h>

extern "C" int set_weight_cache(bool on) {
  executorch::runtime::BackendOptions<1> options;
  options.set_option("weight_cache_enabled", on);
  return static_cast<int>(executorch::runtime::set_option("XnnpackBackend", options.view()));
}
