cmake_minimum_required(VERSION 3.21)
project(train LANGUAGES C)

find_package(onnxgrad REQUIRED)
add_executable(train train.c)
target_link_libraries(train PRIVATE onnxgrad::onnxgrad)
