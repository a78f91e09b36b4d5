#include "cpu/machine.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <cstdlib>

#include "core/base/limit.h"
#include "core/kernels/backend.h"
#include "cpu/thread_pool.h"

namespace pf::cpu {
namespace {

#define PF_INSTRUCTION_SET(isa)                                                              \
  InstructionSet {                                                                           \
    #isa, isa::normalize, isa::rotate, isa::linear, isa::linear_quantised, isa::append,      \
        isa::attend, isa::top_k, isa::linear_top_k, isa::sample, isa::quantise, isa::sketch, \
        isa::shortlist                                                                       \
  }

// The instruction sets that this processor can run, widest first.
const std::vector<InstructionSet>& instruction_sets() {
  // The list is never destroyed: a daemon thread may still be decoding when the process exits.
  static const auto* sets = [] {
    auto* found = new std::vector<InstructionSet>;
#ifdef __x86_64__
#if __GNUC__ >= 10  // build.py gives the VNNI kernels bfloat16 products from that version on.
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16")) {
      found->push_back(PF_INSTRUCTION_SET(avx512_vnni));
      found->back().name = "avx512_bf16";
      found->back().bfloat16_products = true;
    }
#endif
    if (__builtin_cpu_supports("avx512vnni")) found->push_back(PF_INSTRUCTION_SET(avx512_vnni));
    if (__builtin_cpu_supports("avx512bw")) found->push_back(PF_INSTRUCTION_SET(avx512));
    // Every processor with these two also has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef PF_WITH_AVX_VNNI
      if (__builtin_cpu_supports("avxvnni")) {
        found->push_back(PF_INSTRUCTION_SET(avx2));
        found->back().name = "avx2_vnni";
        found->back().linear_quantised = avx2_vnni::linear_quantised;
      }
#endif
      found->push_back(PF_INSTRUCTION_SET(avx2));
    }
#elif defined(__aarch64__)
    found->push_back(PF_INSTRUCTION_SET(neon));
#endif
    found->push_back(PF_INSTRUCTION_SET(portable));
    return found;
  }();
  return *sets;
}

std::string instruction_set_names() {
  std::string names;
  for (const InstructionSet& set : instruction_sets()) names.append(",").append(set.name);
  return names.substr(1);
}

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

}  // namespace

const InstructionSet& chosen_instruction_set() {
  const std::string forced = setting("PADDLE_FAST_ISA");
  for (const InstructionSet& set : instruction_sets()) {
    if (forced.empty() || forced == set.name) return set;
  }
  fail(PF_INVALID, "PADDLE_FAST_ISA is '", forced, "'; on this processor it must be one of ",
       instruction_set_names());
}

int amd_family() {
#ifdef __x86_64__
  static const int family = [] {  // In a virtual machine, each cpuid is a trap.
    unsigned version = 0, unused;
    __get_cpuid(1, &version, &unused, &unused, &unused);
    return __builtin_cpu_is("amd") ? (version >> 8 & 0xf) + (version >> 20 & 0xff) : 0;
  }();
  return family;
#else
  return 0;
#endif
}

// More threads than cores would only wait for each other.
int chosen_threads(int requested) {
  // Decoding is bound by memory bandwidth, which this many cores use up.
  constexpr int kMostByDefault = 16;
  if (requested == 0) requested = size_from_environment("PADDLE_FAST_THREADS", kMostByDefault);
  return std::min(requested, available_cores());
}

}  // namespace pf::cpu

namespace pf {

std::string describe_cpu() {
  return "isa=" + std::string(cpu::chosen_instruction_set().name) +
         " isas=" + cpu::instruction_set_names() +
         " threads=" + std::to_string(cpu::chosen_threads(0));
}

}  // namespace pf
