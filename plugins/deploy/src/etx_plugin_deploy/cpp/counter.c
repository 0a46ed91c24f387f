// A plugin for QEMU that counts the instructions of the first thread, and prints the count at each of the runner's marks.
// Distributions ship no header for plugins, so the few functions that it needs are declared here.
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

struct qemu_plugin_tb;
size_t qemu_plugin_tb_n_insns(const struct qemu_plugin_tb* block);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(uint64_t, struct qemu_plugin_tb*));
void qemu_plugin_register_vcpu_tb_exec_cb(struct qemu_plugin_tb* block, void (*callback)(unsigned, void*), int flags,
                                          void* data);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void (*callback)(uint64_t, unsigned, int64_t, uint64_t));

int qemu_plugin_version = INTERFACE;

// A mark is getppid, with an argument that no real call has.
enum { kGetppid = 173, kMark = 0x657478 };
static uint64_t count;

static void on_block(unsigned thread, void* instructions) {
  if (thread == 0) count += (uintptr_t)instructions;
}

static void on_translation(uint64_t id, struct qemu_plugin_tb* block) {
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_block, 0, (void*)qemu_plugin_tb_n_insns(block));
}

static void on_system_call(uint64_t id, unsigned thread, int64_t number, uint64_t first_argument) {
  if (number == kGetppid && first_argument == kMark) fprintf(stderr, "etx mark %" PRIu64 "\n", count);
}

int qemu_plugin_install(uint64_t id, const void* info, int argc, char** argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
  return 0;
}
