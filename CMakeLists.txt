cmake_minimum_required(VERSION 3.25.2)  # the first with C++20 for CUDA
project(fastdet LANGUAGES NONE)
include(CheckLanguage)

set(FASTDET_PACKAGE "${PROJECT_SOURCE_DIR}/fastdet" CACHE PATH "The folder that receives the libraries")
option(FASTDET_WERROR "Treat warnings as errors" "$ENV{FASTDET_WERROR}")
set(FASTDET_BACKENDS "$ENV{FASTDET_BUILD}" CACHE STRING "The native backends to build; all that can be if empty")
if(NOT FASTDET_BACKENDS)
  set(FASTDET_BACKENDS "cpu;cuda")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "No GCC or Clang: fastdet will use its slower pure-PyTorch backend.")
  return()
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${FASTDET_PACKAGE}")
set(CMAKE_SHARED_MODULE_SUFFIX ".so")
# torch is loaded before these libraries, so they need no path to it, least of all one into a build environment.
set(CMAKE_SKIP_RPATH ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
function(find_python_package name result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE folder COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()
if(NOT TORCH_FOLDER)
  find_python_package(torch TORCH_FOLDER)
endif()

# What every native source is built with. Contraction is off so that all backends round alike.
add_library(fastdet_common INTERFACE)
target_include_directories(fastdet_common INTERFACE csrc)
target_include_directories(fastdet_common SYSTEM INTERFACE "${TORCH_FOLDER}/include")
target_compile_definitions(fastdet_common INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(
  fastdet_common INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra;$<$<BOOL:${FASTDET_WERROR}>:-Werror>>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;$<$<BOOL:${FASTDET_WERROR}>:-Werror=all-warnings>>")
target_link_directories(fastdet_common INTERFACE "${TORCH_FOLDER}/lib")

# Every folder here is a family of operators, whose files are found by their names.
set(FASTDET_FAMILIES "${PROJECT_SOURCE_DIR}/csrc/ops/*")

# The bindings serve every backend. They are built as one file, so that torch's headers are read once.
file(GLOB binding_sources CONFIGURE_DEPENDS "${FASTDET_FAMILIES}/binding.cpp")
add_library(fastdet_bindings OBJECT EXCLUDE_FROM_ALL csrc/core/call.cpp ${binding_sources})
set_target_properties(fastdet_bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(fastdet_bindings PRIVATE fastdet_common)

if(FASTDET_BACKENDS MATCHES "cpu")
  add_subdirectory(csrc/core/cpu)
endif()
if(FASTDET_BACKENDS MATCHES "cuda")
  add_subdirectory(csrc/core/cuda)
endif()
if(FASTDET_BACKENDS MATCHES "emulated")
  add_subdirectory(python_tests/cuda_emulation)
endif()
