// Errors inside the core. api.cc turns them into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "include/paddle_fast.h"

namespace pf {

struct Error : std::runtime_error {
  Error(pf_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  pf_status status;
};

template <class... Parts>
[[noreturn]] void fail(pf_status status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(PF_INVALID, parts...);
}

}  // namespace pf
