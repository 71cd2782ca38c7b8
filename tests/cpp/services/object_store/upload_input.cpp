// `upload-input URL SIZE` stores that much of its standard input through `Storage::upload`, and
// prints the size of each piece that it is asked for. The Python tests run it against a store.
#include <cstdio>
#include <cstdlib>

#include "services/object_store/storage.h"

int main(int argc, char** argv) {
  using namespace stoker;
  if (argc != 3) {
    return 2;
  }
  const Bytes size{std::strtoull(argv[2], nullptr, 10)};
  const Status stored = s3::Storage().upload(argv[1], size, [](std::span<std::byte> piece) {
    fmt::print("{}\n", piece.size());
    return std::fread(piece.data(), 1, piece.size(), stdin) == piece.size()
               ? Status()
               : Error{Code::kNotFound, "the input has ended"};
  });
  if (!stored) {
    fmt::print(stderr, "{}: {}\n", name_of(stored.error().code), stored.error().message);
  }
  return stored ? 0 : 1;
}
