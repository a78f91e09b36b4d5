# cmake -S samples/cpp -B build -DPADDLE_FAST_EXPORT=FOLDER && cmake --build build
cmake_minimum_required(VERSION 3.14)
project(decode CXX)

set(PADDLE_FAST_EXPORT "" CACHE PATH "A folder that `paddle-fast export` wrote")
if(NOT EXISTS "${PADDLE_FAST_EXPORT}/paddle_fast_model.h")
  message(FATAL_ERROR "PADDLE_FAST_EXPORT is '${PADDLE_FAST_EXPORT}', which has no "
    "paddle_fast_model.h; set it to a folder that this release's `paddle-fast export` wrote")
endif()

# The program finds the engine beside itself, so the two can be moved together.
foreach(name libpaddle_fast_core.so paddle_fast_model.h)
  configure_file("${PADDLE_FAST_EXPORT}/${name}" ${name} COPYONLY)
endforeach()
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

find_package(Threads REQUIRED)
add_executable(decode decode.cc)
target_compile_features(decode PRIVATE cxx_std_17)
target_include_directories(decode PRIVATE "${PROJECT_BINARY_DIR}")
target_link_libraries(decode PRIVATE "${PROJECT_BINARY_DIR}/libpaddle_fast_core.so" Threads::Threads)
