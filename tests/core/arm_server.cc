// Runs under qemu-user, and makes the calls that tests/core/arm.py lays out in shared memory.
//
// arm_server DESCRIPTOR ADDRESS BYTES  maps that memory. A line in is a function and the address of
// its pf_call. A line out is "done STATUS", or "allocate OUTPUT DTYPE SIZE...", which an address
// answers.
#include <dlfcn.h>
#include <sys/mman.h>

#include <iostream>
#include <string>

#include "include/paddle_fast.h"

namespace {

void* read_address() {
  uintptr_t address = 0;
  std::cin >> address;
  return reinterpret_cast<void*>(address);
}

void* allocate(void*, int32_t output, const pf_tensor* like) {
  std::cout << "allocate " << output << ' ' << like->dtype;
  for (int axis = 0; axis < like->rank; ++axis) std::cout << ' ' << like->shape[axis];
  std::cout << std::endl;
  return read_address();
}

}  // namespace

int main(int, char** arguments) {
  void* wanted = reinterpret_cast<void*>(std::stoull(arguments[2]));
  if (mmap(wanted, std::stoull(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
           std::stoi(arguments[1]), 0) != wanted) {
    std::cerr << "the shared memory could not be mapped at " << wanted << std::endl;
    return 1;
  }
  for (std::string name; std::cin >> name;) {
    auto* call = static_cast<pf_call*>(read_address());
    call->allocate = allocate;
    const auto function = reinterpret_cast<decltype(&pf_kernel)>(dlsym(RTLD_DEFAULT, name.c_str()));
    const pf_status status = function(call);
    std::cout << "done " << status << std::endl;
  }
}
