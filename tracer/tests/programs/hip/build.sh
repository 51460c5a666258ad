#!/bin/sh
# Builds into FOLDER the stand-in for amdkfd, rocrand_numbers, and for each ROCm release:
#   hip_steps-RELEASE           with kernels for gfx90a
#   hip_steps-RELEASE-stripped  the same, without symbols
#   hip_steps-RELEASE-gfx1100   with kernels for gfx1100 only
# The releases are Debian's 5.2 and, if GPUTRACE_TEST_ROCM and GPUTRACE_TEST_ROCM7 say where they are, 6.3 and 7.2.
set -eu
here=$(dirname "$0")
folder=$1
objects=$folder/objects
warnings='-Wall -Wextra -Wno-unused-parameter -Werror'
# shellcheck disable=SC2086
compile() { ${CC:-cc} -std=gnu11 -O1 $warnings -pthread -D__HIP_PLATFORM_AMD__ "$@"; }

stand_in() {
    # <linux/kfd_ioctl.h> includes <drm/drm.h>, which Debian keeps under another name.
    ln -sfn /usr/include/libdrm "$objects/drm"
    compile -shared -fPIC -fvisibility=hidden -I"$objects" -isystem /usr/include/libdrm \
        -o "$folder/libkfd-stand-in.so" "$here"/../kfd/*.c
}

kernels() {
    # shellcheck disable=SC2086
    clang-15 -x hip -O1 $warnings -D__HIP_PLATFORM_AMD__ -fPIC -fno-exceptions -nogpuinc -nogpulib \
        -fhip-new-launch-api --offload-arch="$1" -c -o "$objects/$1.o" "$here/steps/kernels.hip"
}

hip_steps() {
    program=$folder/hip_steps-$1
    shift
    compile -o "$program" "$objects/steps.o" "$objects/gfx90a.o" "$@" -lhsa-runtime64 -ldl
    compile -o "$program-gfx1100" "$objects/steps.o" "$objects/gfx1100.o" "$@" -lhsa-runtime64 -ldl
    strip -o "$program-stripped" "$program"
}

mkdir -p "$objects"
stand_in
kernels gfx90a
kernels gfx1100
compile -r -o "$objects/steps.o" "$here"/steps/*.c
hip_steps 5.2 -lamdhip64
if [ -n "${GPUTRACE_TEST_ROCM:-}" ]; then
    hip_steps 6.3 -L"$GPUTRACE_TEST_ROCM/lib" -Wl,-rpath,"$GPUTRACE_TEST_ROCM/lib" -lhiprtc -lamdhip64
fi
if [ -n "${GPUTRACE_TEST_ROCM7:-}" ]; then
    # It comes with a newer glibc, and so with its own loader.
    hip_steps 7.2 "$GPUTRACE_TEST_ROCM7/libhiprtc.so.7" "$GPUTRACE_TEST_ROCM7/libamdhip64.so.7" \
        -Wl,--allow-shlib-undefined,--disable-new-dtags,-rpath,"$GPUTRACE_TEST_ROCM7" \
        -Wl,--dynamic-linker,"$GPUTRACE_TEST_ROCM7/ld-linux-x86-64.so.2"
    compile -o "$folder/env-7.2" "$here/env.c" -Wl,-rpath,"$GPUTRACE_TEST_ROCM7" \
        -Wl,--dynamic-linker,"$GPUTRACE_TEST_ROCM7/ld-linux-x86-64.so.2"
fi
compile -o "$folder/rocrand_numbers" "$here/rocrand_numbers.c" -l:librocrand.so.1 -lamdhip64
rm -r "$objects"
