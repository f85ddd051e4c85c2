// Runs the functions of flip.h for a test in another process, as the sanitizers need a program of their own.
//
// A request is a name and then the arguments. Each buffer is a size, -1 for null, and its bytes; it gets an allocation
// of exactly that size. A list of matrices or of buffers is a count and then each of them.
// The reply is the status and then every buffer's bytes.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#include "flip.h"

static struct {
  void* data;
  int64_t size;
} buffers[256];
static int buffer_count;

template <typename T>
static T read() {
  using Element = std::remove_const_t<std::remove_pointer_t<T>>;
  T value;
  if constexpr (std::is_same_v<T, FlipMatrix>) {
    value = {read<void*>(), read<int64_t>(), read<int64_t>(), read<int64_t>(), read<int64_t>()};
  } else if constexpr (std::is_same_v<Element, FlipMatrix> || std::is_pointer_v<Element>) {
    const int64_t count = read<int64_t>();
    Element* list = new Element[count];
    for (int64_t i = 0; i < count; ++i) list[i] = read<Element>();
    value = list;
  } else if constexpr (std::is_pointer_v<T>) {
    const int64_t size = read<int64_t>();
    if (size < 0) return nullptr;
    void* data = malloc(size);
    if (fread(data, 1, size, stdin) != size_t(size)) exit(1);
    buffers[buffer_count++] = {data, size};
    value = static_cast<T>(data);
  } else if (fread(&value, sizeof value, 1, stdin) != 1) {
    exit(1);
  }
  return value;
}

template <typename... Parameters>
static void serve(int (*function)(Parameters...)) {
  struct Call {
    int64_t status;
    Call(int (*function)(Parameters...), Parameters... arguments) : status(function(arguments...)) {}
  };
  buffer_count = 0;
  const Call call{function, read<Parameters>()...};  // braces read the arguments in order
  fwrite(&call.status, sizeof call.status, 1, stdout);
  for (int i = 0; i < buffer_count; ++i) {
    fwrite(buffers[i].data, 1, buffers[i].size, stdout);
    free(buffers[i].data);
  }
  fflush(stdout);
}

#define SERVE(function) \
  if (!strcmp(name, #function "\n")) serve(flip_##function)

int main() {
  for (char name[64]; fgets(name, sizeof name, stdin);) {
    SERVE(update);
    SERVE(add_draws);
    SERVE(gram_norms);
    SERVE(embedding_norms);
    SERVE(layer_norm_grads);
    SERVE(add_linear_norms);
    SERVE(add_squares);
    SERVE(clip_factors);
    SERVE(weigh_rows);
    SERVE(add_embedding_grads);
  }
}
