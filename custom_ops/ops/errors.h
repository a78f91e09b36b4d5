// How an op reports a failure to Paddle.
#pragma once

#include <sstream>

#include "paddle/extension.h"
#include "paddle_fast.h"

namespace {

// Paddle aborts on any exception type but its own, and passes on only the text. The Python side
// reads the status back from that.
template <class... Parts>
[[noreturn]] void fail(pf_status status, const Parts&... parts) {
  std::ostringstream message;
  message << "[paddle_fast " << status << "] ";
  (message << ... << parts) << "\n";
#ifdef PADDLE_THROW  // Paddle 3, whose graph executor drops the text of a PD_THROW.
  PADDLE_THROW(common::errors::InvalidArgument("%s", message.str()));
#else
  PD_THROW(message.str());
#endif
}

}  // namespace
