# IREE opens only libcuda.so, and most containers have only libcuda.so.1. This library has the first name, no symbols,
# and a dependency on the second, so whoever looks a function up in it gets the driver's own.
# pyproject.toml includes this file, since only the Python package reaches GPUs.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;")
  add_library(cuda_stand_in SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
  set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY link_only)
  add_library(cuda_alias SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
  set_target_properties(cuda_alias PROPERTIES OUTPUT_NAME cuda SKIP_BUILD_RPATH ON)
  target_link_options(cuda_alias PRIVATE LINKER:--no-as-needed)
  target_link_libraries(cuda_alias PRIVATE cuda_stand_in)
  install(TARGETS cuda_alias DESTINATION ortkiln/cuda_alias)
endif()
