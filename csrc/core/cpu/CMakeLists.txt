# The kernels are built once for each instruction set. instruction_sets.h checks for the same features at run time.
file(GLOB kernel_sources CONFIGURE_DEPENDS "${FASTDET_FAMILIES}/cpu*.cpp")
list(APPEND kernel_sources anchor_index.cpp ordering.cpp)
# On x86, GCC interleaves independent chains of arithmetic only when asked, which a file does with this comment.
# The coders gain a sixth from it.
foreach(source IN LISTS kernel_sources)
  file(STRINGS "${source}" request REGEX "^// Built with instruction scheduling")
  if(request AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
  endif()
endforeach()
set(avx2_flags -mavx2 -mbmi -mbmi2)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)
set(instruction_sets baseline)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FASTDET_TARGETS_X86)
if(FASTDET_TARGETS_X86)
  list(APPEND instruction_sets avx2 avx512)
endif()

add_library(fastdet_kernels STATIC)
target_link_libraries(fastdet_kernels PUBLIC fastdet_common)
foreach(set IN LISTS instruction_sets)
  add_library(fastdet_${set} OBJECT ${kernel_sources})
  target_link_libraries(fastdet_${set} PRIVATE fastdet_common)
  target_compile_definitions(fastdet_${set} PRIVATE FASTDET_ISA=${set})
  # Rows are read both as structs and as arrays of coordinates.
  target_compile_options(fastdet_${set} PRIVATE ${${set}_flags} -fno-strict-aliasing -fno-math-errno)
  target_sources(fastdet_kernels PRIVATE $<TARGET_OBJECTS:fastdet_${set}>)
  if(set STREQUAL "baseline")
    target_compile_definitions(fastdet_${set} PRIVATE FASTDET_IS_BASELINE)
  else()
    add_custom_command(
      TARGET fastdet_kernels PRE_LINK
      COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" -DSET=${set} "-DOBJECTS=$<TARGET_OBJECTS:fastdet_${set}>" -P
              "${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake"
      VERBATIM)
  endif()
endforeach()

add_library(fastdet_cpu MODULE backend.cpp memory.cpp)
target_link_libraries(fastdet_cpu PRIVATE fastdet_bindings fastdet_kernels torch_cpu)

find_python_package(pybind11 PYBIND11_FOLDER)
Python_add_library(_native MODULE WITH_SOABI module.cpp)
target_include_directories(_native SYSTEM PRIVATE "${PYBIND11_FOLDER}/include")
target_compile_definitions(_native PRIVATE FASTDET_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_compile_options(_native PRIVATE -O1)  # it has no hot code, and builds in half the time
target_link_libraries(_native PRIVATE fastdet_common ${CMAKE_DL_LIBS})

# For tools/check_kernels.py.
file(GLOB check_sources CONFIGURE_DEPENDS "${FASTDET_FAMILIES}/check.cpp")
add_executable(fastdet_check EXCLUDE_FROM_ALL ../check/main.cpp ${check_sources})
set_target_properties(fastdet_check PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(fastdet_check PRIVATE -O1 -pthread)
target_link_libraries(fastdet_check PRIVATE fastdet_kernels -pthread)
