// The choice of instruction set and of the number of threads.
#pragma once

#include <string_view>

#include "cpu/vector_kernels.h"

namespace pf::cpu {

struct InstructionSet {
  std::string_view name;
  decltype(&portable::normalize) normalize;
  decltype(&portable::rotate) rotate;
  decltype(&portable::linear) linear;
  decltype(&portable::linear_quantised) linear_quantised;
  decltype(&portable::append) append;
  decltype(&portable::attend) attend;
  decltype(&portable::top_k) top_k;
  decltype(&portable::linear_top_k) linear_top_k;
  decltype(&portable::sample) sample;
  decltype(&portable::quantise) quantise;
  decltype(&portable::sketch) sketch;
  decltype(&portable::shortlist) shortlist;
  bool bfloat16_products = false;  // See Workspace.
};

const InstructionSet& chosen_instruction_set();

// The family that cpuid reports on an AMD processor, and 0 on any other.
int amd_family();
constexpr int kZen3Or4 = 0x19, kZen5 = 0x1a;

// `requested` of zero asks for the default.
int chosen_threads(int requested);

}  // namespace pf::cpu
