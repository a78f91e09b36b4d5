// The memory and cores that a container, or any other control group, allows this process.
#pragma once

#include <cstdint>

namespace pf {

// A field is INT64_MAX where there is no limit.
struct CgroupLimits {
  int64_t bytes = INT64_MAX;
  int64_t cores = INT64_MAX;  // Rounded up.
};

// The lowest limits among the process's groups and their ancestors, in cgroup v1 and v2. Read once.
const CgroupLimits& cgroup_limits();

}  // namespace pf
