cmake_minimum_required(VERSION 3.20)
project(ortkiln LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter)

add_library(_shim MODULE interpreter.c shim.c)
set_target_properties(_shim PROPERTIES PREFIX "" C_STANDARD 11)
target_compile_definitions(_shim PRIVATE KILN_VERSION="${SKBUILD_PROJECT_VERSION}")
target_compile_options(_shim PRIVATE -Wall -Wextra -Wno-unused-parameter)
target_link_libraries(_shim PRIVATE ${CMAKE_DL_LIBS})

set(bindings ${CMAKE_CURRENT_BINARY_DIR}/_bindings.py)
add_custom_command(
  OUTPUT ${bindings}
  COMMAND Python::Interpreter write_bindings.py ${bindings} ort_abi.h shim.h
  DEPENDS write_bindings.py ort_abi.h shim.h
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
)
add_custom_target(bindings ALL DEPENDS ${bindings})

install(TARGETS _shim DESTINATION ortkiln)
install(FILES ${bindings} DESTINATION ortkiln)
