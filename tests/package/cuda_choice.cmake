# Run with -P. A user without a fitting nvcc must get a build without the CUDA kernels, and be told why.
set(work ${CMAKE_CURRENT_BINARY_DIR}/cuda_choice)

function(expect setting torch_cuda nvcc_release status complaint)
  file(REMOVE_RECURSE ${work})
  file(WRITE ${work}/version.py "debug = False\ncuda: Optional[str] = ${torch_cuda}\n")
  if(nvcc_release)  # It knows its version, and compiles nothing.
    file(WRITE ${work}/bin/nvcc "#!/bin/sh\necho 'release ${nvcc_release}, V'\ntest $1 = --version\n")
    file(CHMOD ${work}/bin/nvcc PERMISSIONS OWNER_READ OWNER_EXECUTE)
  endif()
  execute_process(
    COMMAND ${CMAKE_COMMAND} -DFULLBORE_CUDA=${setting} -DTORCH_ROOT=${work} -DPROJECT_BINARY_DIR=${work}
            -DCMAKE_FIND_ROOT_PATH=${work} -DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY -DCMAKE_PROGRAM_PATH=/bin
            -P ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../cmake/Cuda.cmake
    WORKING_DIRECTORY ${work} RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(NOT (failed EQUAL status AND said MATCHES "${complaint}"))
    message(FATAL_ERROR "Expected status ${status} and \"${complaint}\", and got ${failed} and:\n${said}")
  endif()
endfunction()

unset(ENV{CUDACXX})
expect(AUTO None 13.0 0 "without the CUDA kernels: this build of torch has no CUDA")
expect(AUTO '13.0' "" 0 "without the CUDA kernels: there is no nvcc")
expect(AUTO '12.8' 13.0 0 "torch has CUDA 12, and .* has CUDA 13.0")
expect(AUTO '13.0' 13.1 0 "nvcc does not work with")
expect(OFF '13.0' 13.0 0 "FULLBORE_CUDA is off")
expect(ON '13.0' "" 1 "cannot be built: there is no nvcc")
