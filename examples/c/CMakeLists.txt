cmake_minimum_required(VERSION 3.20)
project(run_model LANGUAGES C)

# Give ONNX Runtime's folder as CMAKE_PREFIX_PATH.
find_path(ORT_INCLUDE_DIR onnxruntime_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(run_model run_model.c)
target_include_directories(run_model PRIVATE ${ORT_INCLUDE_DIR})
target_link_libraries(run_model PRIVATE ${ORT_LIBRARY})
