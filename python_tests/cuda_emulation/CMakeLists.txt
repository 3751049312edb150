# The CUDA kernels as C++ for the host. This folder comes first on the include path, so its Device replaces the real one.
file(GLOB kernel_sources CONFIGURE_DEPENDS "${FASTDET_FAMILIES}/cuda*.cu")
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
add_library(fastdet_emulated MODULE backend.cpp ${kernel_sources})
target_include_directories(fastdet_emulated PRIVATE .)
target_compile_options(fastdet_emulated PRIVATE -fno-strict-aliasing -w)
target_link_libraries(fastdet_emulated PRIVATE fastdet_bindings fastdet_common torch_cpu)
