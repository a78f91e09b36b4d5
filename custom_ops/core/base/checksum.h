// CRC-32C, as iSCSI and ext4 use it. Processors have an instruction for it, so it keeps up with
// reading a file from the page cache.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pf {

// Continues `crc`, which is 0 for no bytes, over these.
uint32_t crc32c(uint32_t crc, const void* data, size_t size);

}  // namespace pf
