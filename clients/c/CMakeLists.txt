cmake_minimum_required(VERSION 3.21)
project(onnxgrad VERSION 0.1.0 LANGUAGES C)

if(PROJECT_IS_TOP_LEVEL)
    option(BUILD_SHARED_LIBS "Build a shared library, not a static one" ON)
    if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
        set(CMAKE_BUILD_TYPE Release)
    endif()
endif()
# The installed library then finds the onnxruntime that it was built with.
option(CMAKE_INSTALL_RPATH_USE_LINK_PATH "Record the dependencies' folders on installing" ON)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/onnxgradDependencies.cmake)
if(ONNXGRAD_MISSING)
    message(FATAL_ERROR "${ONNXGRAD_MISSING}")
endif()
find_package(ZLIB 1.2.9 REQUIRED)

add_library(onnxgrad
    src/batch.c src/errors.c src/files.c src/graph.c src/manifest.c src/running.c src/runtime.c
    src/safetensors.c src/state.c src/tensors.c src/trainer.c src/types.c src/values.c)
add_library(onnxgrad::onnxgrad ALIAS onnxgrad)
target_include_directories(onnxgrad PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(onnxgrad PRIVATE onnxruntime::onnxruntime jansson::jansson ZLIB::ZLIB)
if(UNIX)
    target_link_libraries(onnxgrad PRIVATE m)
endif()
if(MSVC)
    target_compile_definitions(onnxgrad PRIVATE _CRT_SECURE_NO_WARNINGS)
endif()
set_target_properties(onnxgrad PROPERTIES
    C_STANDARD 11
    C_STANDARD_REQUIRED ON
    C_VISIBILITY_PRESET hidden
    DEFINE_SYMBOL ONNXGRAD_EXPORTS
    POSITION_INDEPENDENT_CODE ON
    VERSION ${PROJECT_VERSION}
    SOVERSION 1)
get_target_property(ONNXGRAD_TYPE onnxgrad TYPE)
if(ONNXGRAD_TYPE STREQUAL "SHARED_LIBRARY" AND CMAKE_SYSTEM_NAME MATCHES "Linux|Android")
    # A static Jansson or zlib would otherwise be exported too.
    target_link_options(onnxgrad PRIVATE LINKER:--exclude-libs,ALL)
endif()

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/onnxgrad)
configure_file(cmake/onnxgradConfig.cmake.in onnxgradConfig.cmake @ONLY)
write_basic_package_version_file(onnxgradConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS onnxgrad EXPORT onnxgradTargets)
install(FILES include/onnxgrad.h TYPE INCLUDE)
install(EXPORT onnxgradTargets NAMESPACE onnxgrad:: DESTINATION ${config_folder})
install(FILES
    cmake/onnxgradDependencies.cmake
    ${PROJECT_BINARY_DIR}/onnxgradConfig.cmake
    ${PROJECT_BINARY_DIR}/onnxgradConfigVersion.cmake
    DESTINATION ${config_folder})
