// The settings that ExecuTorch's builds for Android and iOS have, and the libraries of its wheel have not.
#pragma once

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/backend/options.h>

namespace etx {

// Call it before a method is loaded. It turns on XNNPACK's cache of packed weights, and one workspace for all
// partitions.
inline ::executorch::runtime::Error use_phone_settings() {
  constexpr int kOneWorkspace = 2;
  ::executorch::runtime::BackendOptions<2> options;
  options.set_option("weight_cache_enabled", true);
  options.set_option("workspace_sharing_mode", kOneWorkspace);
  return ::executorch::runtime::set_option("XnnpackBackend", options.view());
}

}  // namespace etx
