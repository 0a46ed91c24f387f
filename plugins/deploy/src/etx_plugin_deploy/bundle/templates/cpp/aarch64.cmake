# Builds for 64-bit Arm Linux, and runs the tests under QEMU:
#   cmake -S . -B build-arm --toolchain aarch64.cmake && cmake --build build-arm && ctest --test-dir build-arm
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)

find_program(AARCH64_CXX NAMES aarch64-linux-gnu-g++ aarch64-conda-linux-gnu-g++)
if(NOT AARCH64_CXX)
  message(FATAL_ERROR "No compiler for aarch64. Install it: apt install g++-aarch64-linux-gnu")
endif()
set(CMAKE_CXX_COMPILER "${AARCH64_CXX}")
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES AARCH64_CXX)

find_program(AARCH64_QEMU NAMES qemu-aarch64 qemu-execve-aarch64 qemu-aarch64-static)
if(AARCH64_QEMU)
  # The emulated program is started by the compiler's own loader, with its libraries.
  set(folders)
  foreach(name libstdc++.so.6 libc.so.6 ld-linux-aarch64.so.1)
    execute_process(COMMAND "${AARCH64_CXX}" -print-file-name=${name} OUTPUT_VARIABLE file OUTPUT_STRIP_TRAILING_WHITESPACE)
    get_filename_component(folder "${file}" DIRECTORY)
    list(APPEND folders "${folder}")
  endforeach()
  list(JOIN folders ":" folders)
  # Not QEMU's default core, on which QEMU 7.2 computes int8 wrongly.
  set(CMAKE_CROSSCOMPILING_EMULATOR "${AARCH64_QEMU}" -cpu cortex-a76 "${file}" --library-path "${folders}")
else()
  message(STATUS "No QEMU, so the tests cannot run here. Install it: apt install qemu-user")
endif()
