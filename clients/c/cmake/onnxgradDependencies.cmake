# Finds onnxruntime and Jansson by their files, since most of their packages come with no CMake
# configuration or with a wrong one. A parent project may define either target itself.
function(onnxgrad_import name header)
    if(TARGET ${name}::${name})
        return()
    endif()
    string(TOUPPER ${name} variable)
    find_path(${variable}_INCLUDE_DIR ${header} PATH_SUFFIXES ${ARGN})
    find_library(${variable}_LIBRARY ${name})
    if(NOT ${variable}_INCLUDE_DIR OR NOT ${variable}_LIBRARY)
        set(ONNXGRAD_MISSING "onnxgrad needs ${name}: add its prefix to CMAKE_PREFIX_PATH, or set \
${variable}_INCLUDE_DIR and ${variable}_LIBRARY" PARENT_SCOPE)
        return()
    endif()
    add_library(${name}::${name} UNKNOWN IMPORTED)
    set_target_properties(${name}::${name} PROPERTIES
        IMPORTED_LOCATION "${${variable}_LIBRARY}"
        INTERFACE_INCLUDE_DIRECTORIES "${${variable}_INCLUDE_DIR}")
endfunction()

unset(ONNXGRAD_MISSING)
onnxgrad_import(onnxruntime onnxruntime_c_api.h onnxruntime onnxruntime/core/session)
onnxgrad_import(jansson jansson.h)
