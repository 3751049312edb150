// What the bindings, which are built once for all backends, need to know of the one that they are linked into.
#pragma once

#include <cstddef>

namespace fastdet {

struct Backend {
  const char* library;  // the namespace in torch.ops
  const char* dispatch_key;
  size_t alignment;  // in bytes, that `Call::contiguous` ensures
};

extern const Backend kBackend;

}  // namespace fastdet
