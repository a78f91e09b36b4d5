#include "core/base/cgroup.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>

namespace pf {
namespace {

// Lowers `least` to one group's limits. The file of an unset limit holds "max" or -1, or is absent.
void apply_group(const std::string& folder, CgroupLimits& least) {
  const auto file = [&](const char* name) { return std::ifstream(folder + "/" + name); };
  int64_t bytes = 0, quota = 0, period = 0;
  if (file("memory.max") >> bytes) least.bytes = std::min(least.bytes, bytes);
  // Unlike v1's memory.limit_in_bytes, this also counts the ancestors that a container cannot see.
  std::ifstream statistics = file("memory.stat");
  for (std::string key; statistics >> key >> bytes;) {
    if (key == "hierarchical_memory_limit") least.bytes = std::min(least.bytes, bytes);
  }
  if (file("memory.limit_in_bytes") >> bytes) least.bytes = std::min(least.bytes, bytes);
  if (!(file("cpu.max") >> quota >> period)) {
    file("cpu.cfs_quota_us") >> quota;
    file("cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) least.cores = std::min(least.cores, (quota - 1) / period + 1);
}

// mountinfo writes a space or a backslash as a backslash and three octal digits.
std::string unescaped(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != path.npos; ++at) {
    path.replace(at, 4, 1, static_cast<char>(std::stoi(path.substr(at + 1, 3), nullptr, 8)));
  }
  return path;
}

// Applies the group at `path` and its ancestors. `controllers` names the v1 hierarchy that they
// belong to, and is empty for v2.
void apply_hierarchy(const std::string& controllers, const std::string& path, CgroupLimits& least) {
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream words(line);
    std::string skipped, top, folder, type, options;
    words >> skipped >> skipped >> skipped >> top >> folder;
    while (words >> skipped && skipped != "-") continue;
    words >> type >> skipped >> options;
    const bool listed = (options + ",").find("," + controllers + ",") != options.npos;
    if (controllers.empty() ? type != "cgroup2" : type != "cgroup" || !listed) continue;
    // A container's mount shows only the groups from `top` down.
    top = top == "/" ? "" : unescaped(top);
    if ((path + "/").rfind(top + "/", 0) != 0) continue;
    for (std::string below = path.substr(top.size());; below.erase(below.rfind('/'))) {
      apply_group(unescaped(folder) + below, least);
      if (below.empty()) break;
    }
  }
}

}  // namespace

const CgroupLimits& cgroup_limits() {
  static const CgroupLimits limits = [] {
    CgroupLimits least;
    std::ifstream groups("/proc/self/cgroup");
    for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                            std::getline(groups, controllers, ':') &&
                                            std::getline(groups, path);) {
      apply_hierarchy(controllers, path, least);
    }
    return least;
  }();
  return limits;
}

}  // namespace pf
