// Tells torch that it has a CUDA device, whose memory is host memory. kernels.py has the rest.
#include <ATen/core/TensorBase.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <atomic>

using namespace c10;
static const Device GPU(DeviceType::CUDA, 0);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void*) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
// Preferred, since a CUDA build of torch has hooks of its own.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, CUDAHooks)
}

struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device) const override { return getStream(GPU); }
  Stream getNewStream(Device, int) const override { return getStream(GPU); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

static std::atomic<int64_t> held{0};
struct Owner { Storage storage; int64_t counted; };

// The same bytes, under the other device's name.
static Storage renamed(const Storage& storage, bool gpu) {
  auto* owner = new Owner{storage, gpu ? int64_t(storage.nbytes()) : 0};
  held += owner->counted;
  auto release = [](void* one) { held -= static_cast<Owner*>(one)->counted; delete static_cast<Owner*>(one); };
  DataPtr data(storage.mutable_data(), owner, release, gpu ? GPU : Device(kCPU));
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), GetCPUAllocator(), true);
}

extern "C" int64_t bytes_held() { return held; }

// Both arguments are `Tensor._cdata`. `target` becomes a view of `source`'s memory, and stays what it is to autograd.
extern "C" void point_at(TensorImpl* target, TensorImpl* source) {
  target->set_storage_keep_dtype(renamed(source->storage(), target->is_cuda()));
  target->set_sizes_and_strides(source->sizes(), source->strides(), source->storage_offset());
}

static TensorImpl* on_other_device(TensorImpl* source) {
  bool gpu = !source->is_cuda();
  auto made = make_intrusive<TensorImpl>(
      renamed(source->storage(), gpu), DispatchKeySet(gpu ? DispatchKey::CUDA : DispatchKey::CPU), source->dtype());
  made->set_sizes_and_strides(source->sizes(), source->strides(), source->storage_offset());
  return made.release();
}

struct _object;
_object* THPVariable_Wrap(const at::TensorBase&);
extern "C" _object* alias(TensorImpl* source) {
  return THPVariable_Wrap(at::TensorBase(intrusive_ptr<TensorImpl, UndefinedTensorImpl>::reclaim(on_other_device(source))));
}
