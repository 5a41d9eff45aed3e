cmake_minimum_required(VERSION 3.20)
project(ortkiln LANGUAGES C)

file(STRINGS ../pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "\".*\"" quoted_version "${version}")

set(system $<IF:$<BOOL:${WIN32}>,windows,posix>)
set(executor elf.c interpreter.c memory.c platform_${system}.c program.c reader.c scheduler.c workspace.c)
list(TRANSFORM executor PREPEND executor/)
set(loader archive.c json.c partition.c processor.c sha256.c signature.c xxh3.c)
list(TRANSFORM loader PREPEND loader/)
if(NOT WIN32)  # Code for the executor does not run there.
  set(standalone archives.c fallback.c files.c graph.c hooks.c messages.c partitions.c settings.c)
  list(TRANSFORM standalone PREPEND standalone/)
endif()
add_library(_shim MODULE environment.c extern_schema.c interpreter.c memory.c node.c profiler.c quota.c shim.c
                         system_${system}.c termination.c ${executor} ${loader} ${standalone})
set_target_properties(_shim PROPERTIES PREFIX "" C_STANDARD 11 WINDOWS_EXPORT_ALL_SYMBOLS ON SKIP_BUILD_RPATH ON)
target_compile_definitions(_shim PRIVATE KILN_VERSION=${quoted_version})

if(MSVC)
  target_compile_definitions(_shim PRIVATE _CRT_SECURE_NO_WARNINGS)
  target_compile_options(_shim PRIVATE /W3 /experimental:c11atomics)
else()
  target_compile_options(_shim PRIVATE -Wall -Wextra -Wno-unused-parameter)
endif()

if(WIN32)
  set_target_properties(_shim PROPERTIES SUFFIX .pyd)  # so that Python's import system finds it
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # glibc 2.34 moved these functions and gave them a new symbol version, which a library built there would require.
  # Linked against a stand-in that has no versions, the shim takes them from the libdl of any glibc.
  file(CONFIGURE OUTPUT dl.c CONTENT "void dladdr(void) {} void dlerror(void) {} void dlopen(void) {} void dlsym(void) {}")
  add_library(dl_stand_in SHARED ${CMAKE_CURRENT_BINARY_DIR}/dl.c)
  set_target_properties(dl_stand_in PROPERTIES OUTPUT_NAME dl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY link_only)
  target_link_libraries(_shim PRIVATE dl_stand_in)
  target_link_options(_shim PRIVATE LINKER:-Bsymbolic)  # Two copies in one process each keep to their own symbols.
else()
  target_link_libraries(_shim PRIVATE ${CMAKE_DL_LIBS})
endif()

install(TARGETS _shim DESTINATION ortkiln)

# The bindings are part of the Python package. The library alone builds without Python.
if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(bindings ${CMAKE_CURRENT_BINARY_DIR}/_bindings.py)
  add_custom_command(
    OUTPUT ${bindings}
    COMMAND Python::Interpreter write_bindings.py ${bindings} ort_abi.h shim.h executor/format.h loader/loader.h
    DEPENDS write_bindings.py ort_abi.h shim.h executor/format.h loader/loader.h
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  )
  add_custom_target(bindings ALL DEPENDS ${bindings})
  install(FILES ${bindings} DESTINATION ortkiln)
endif()
