#!/usr/bin/env bash
# setup.sh [VENV]: writes VENV/paper-gpu/python, which has VENV's packages, a CUDA build of torch and an emulated GPU.
# VENV is .venv by default. Needs Linux on x86-64, gcc and g++, and 6 GB of disk. Does nothing if it is up to date.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=$(cd "${1:-$here/../../.venv}" && pwd)
out=${PAPER_GPU_FOLDER:-$venv/paper-gpu}
python=$out/venv/bin/python
packages() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }

wanted=$(cat "$here"/{setup.sh,driver.c,values.cpp,sitecustomize.py} | cksum; echo "$venv $out")
[ "$(cat "$out/built" 2>/dev/null)" = "$wanted" ] && exit 0

echo "Setting up the paper GPU; the first time takes a few minutes." >&2
[ -x "$out/venv/bin/pip" ] || "$venv/bin/python" -m venv "$out/venv"
rm -f "$(packages "$python")/project.pth"  # or pip would count VENV's torch as installed
# torch brings CUDA's headers, except those of the compiler.
"$out/venv/bin/pip" install --quiet --disable-pip-version-check torch==2.14.1 "nvidia-cuda-crt==13.0.*"
echo "import site; site.addsitedir('$(packages "$venv/bin/python")')" > "$(packages "$python")/project.pth"
torch=$(packages "$python")/torch

# Every CUDA call that torch links to and driver.c leaves out does nothing, and succeeds.
gcc -O2 -fPIC -w -c "$here/driver.c" -I"$torch/../nvidia/cu13/include" -o "$out/driver.o"
{
    nm -D --undefined-only "$torch"/lib/lib{torch_cuda,c10_cuda,torch_python,caffe2_nvrtc}.so | awk '{ print $2 }' | sed 's/@.*//'
    strings "$torch/lib/libc10_cuda.so" | grep -E '^nvml[A-Z]\w+$'
    printf '%s\n' nvmlInitWithFlags nvmlShutdown cuInit
} | grep -E '^(__cuda|cuda[A-Z]|cu[A-Z]|cublas|cudnn|cufft|nvml)' \
  | grep -vE '^cuFile|GetError(String|Name)|GetVersion|GetProperty|GetCudartVersion' \
  | sort -u | comm -23 - <(nm --defined-only "$out/driver.o" | awk '{ print $3 }' | sort) \
  | sed 's/.*/int &(void) { return 0; }/' > "$out/succeed.c"
gcc -O2 -fPIC -shared -w "$out/driver.o" "$out/succeed.c" -Wl,-soname,libcuda.so.1 -o "$out/libcuda.so.1"
ln -sf libcuda.so.1 "$out/libnvidia-ml.so.1"
g++ -O1 -std=c++20 -fPIC -shared -w "$here/values.cpp" -I"$torch/include" -L"$torch/lib" -lc10 -ltorch_cpu -o "$out/values.so"
cp -f "$here/sitecustomize.py" "$out/"

cat > "$out/python" <<END
#!/bin/sh
export LD_PRELOAD="$out/libcuda.so.1" LD_LIBRARY_PATH="$out\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
export PYTHONPATH="$out\${PYTHONPATH:+:\$PYTHONPATH}" TORCH_CUDNN_V8_API_DISABLED=1 TORCH_DISABLE_NATIVE_JIT=1
exec "\${PAPER_GPU_PYTHON:-$python}" "\$@"
END
chmod +x "$out/python"
echo "$wanted" > "$out/built"
