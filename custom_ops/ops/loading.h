// What the op library checks when Paddle loads it.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>

#include "paddle_fast.h"

// Paddle may have loaded the core of an earlier export first, and that core lacks these functions.
#pragma weak pf_folder_check
#pragma weak pf_last_error

// Paddle's libraries have it, but its wheels lack the header.
namespace paddle {
std::string get_version();
}

namespace {

// Paddle keeps no binary interface between builds, so under another one none of it may be called.
// PF_PADDLE_COMMIT is left undefined by a program that compiles the shim into itself.
bool built_for_this_paddle() {
#ifdef PF_PADDLE_COMMIT
#define PF_QUOTE(word) #word
#define PF_TEXT_OF(macro) PF_QUOTE(macro)
  return paddle::get_version().find(PF_TEXT_OF(PF_PADDLE_COMMIT)) != std::string::npos;
#else
  return true;
#endif
}

// Paddle reads an export's weights without checking them. A program that lacks our Python package
// loads this library first, from the same folder.
void check_own_folder() {
  Dl_info own;
  if (!pf_folder_check || !dladdr(reinterpret_cast<void*>(check_own_folder), &own)) return;
  const std::string path = own.dli_fname, folder = path.substr(0, path.rfind('/') + 1);
  const auto has = [&](const char* name) { return access((folder + name).c_str(), F_OK) == 0; };
  // The manifest of a format that has checksums lists their file, which may have been lost.
  std::ostringstream manifest;
  manifest << std::ifstream(folder + "paddle_fast.json").rdbuf();
  const char* checksums = "paddle_fast.checksums";
  const bool has_checksums = has(checksums) || manifest.str().find(checksums) != std::string::npos;
  if (!has_checksums || !has("model.pdiparams")) return;
  if (pf_folder_check(folder.c_str()) != PF_OK) throw std::runtime_error(pf_last_error());
}

}  // namespace
