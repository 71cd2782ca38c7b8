// The cache's stored formats.
#include "cache_service/store/records.h"
#include "services/client/cache/export_bundle.h"
#include "services/contracts/cache/compression.h"
#include "tests/fuzz/target.h"

namespace stoker::fuzz {
namespace {

using namespace cache;

std::unique_ptr<File> create(const char* name) {
  return must(local_file_system().open(scratch() / name, OpenMode::kCreate, Caching::kBuffered));
}

/// Puts the chunks' digests right, as anyone who edits a bundle can.
std::string with_digests(std::string_view bundle) {
  Unpacker in(bundle);
  const std::string_view header = in.raw(12);
  Digest chain = Digest::of(header);
  Packer out;
  out.raw(header);
  while (in.rest_size() >= sizeof(std::uint32_t) + sizeof(Digest)) {
    const auto size = in.number<std::uint32_t>();
    in.digest();
    const std::string_view stored = in.raw(std::min<std::size_t>(size, in.rest_size()));
    chain = Hasher().update(chain.bytes).update(bytes_of(stored)).finish();
    out.number(size).digest(chain).raw(stored);
  }
  return out.raw(in.rest()).take();
}

/// Reads a bundle, and writes its entries as another.
Result<std::string> copy_bundle(std::string_view bundle) {
  const auto from = create("from.bundle");
  const auto to = create("to.bundle");
  must(from->write_at(0, bytes_of(bundle)));
  BundleWriter writer(*to);
  STOKER_TRY(read_bundle(*from, "from.bundle", [&](std::span<const PutItem> entries) {
    for (const PutItem& entry : entries) {
      expect(decode_fields(entry.key.fields).has_value(), "an entry's fields can be read");
      expect(key_at(address_of(entry.key)).name == entry.key.name, "a key has one address");
      must(writer.add(entry));
    }
    return Status();
  }));
  must(writer.finish());
  return read_file(local_file_system(), scratch() / "to.bundle", gibibytes(1));
}

bool bundle(std::string_view input) {
  const auto copy = copy_bundle(with_digests(input));
  expect(!copy || must(copy_bundle(*copy)) == *copy, "a bundle reads back");
  return copy.ok();
}

/// Its one chunk is left uncompressed, so that a mutation reaches the records.
std::string bundle_seed() {
  const std::string fields = encode_fields({{{"source", "abc"}}});
  Packer records;
  for (const KeyView& key : {KeyView{"default", "gcc/1", fields}, KeyView{"team", "fx/2"}}) {
    records.text(key.space)
        .text(key.name)
        .text(key.fields)
        .number(5UL)
        .number(uint8_t{1})
        .text("x");
  }
  const std::string chunk =
      Packer().number(uint8_t{0}).number(records.size()).raw(records.take()).take();
  Packer file;
  file.raw("STOKERCB").number(1U).number(static_cast<std::uint32_t>(chunk.size())).digest({});
  return file.raw(chunk).number(0U).digest({}).take();
}

template <class Record>
bool reads_as(std::string_view input) {
  Record record{};
  Record again{};
  const bool read = decode(input, record);
  expect(!read || (decode(encode(record), again) && encode(again) == encode(record)),
         "a record reads back");
  return read;
}

bool store_record(std::string_view input) {
  const std::array read{reads_as<Entry>(input), reads_as<BlobReference>(input),
                        reads_as<Totals>(input), reads_as<Stamp>(input)};
  return read != decltype(read){} || !decode_fields(input).value_or(std::vector<Field>()).empty();
}

std::string store_record_seed() { return encode(Entry{.size = {5}, .embedded = "value"}); }

bool compressed(std::string_view input) {
  std::string room;
  for (const Codec codec : {Codec::kZstd, Codec::kLz4}) {
    const std::string packed = compress(input, codec);
    expect(must(decompress(packed, {input.size()}, room)) == input, "compression loses nothing");
  }
  return decompress(input, {kMaxValueSize}, room).ok();
}

std::string compressed_seed() { return compress(std::string(100, 'a') + std::string(100, 'b')); }

}  // namespace

std::vector<Target> cache_targets() {
  return {{"bundle", bundle, bundle_seed},
          {"store-record", store_record, store_record_seed},
          {"compressed", compressed, compressed_seed}};
}

}  // namespace stoker::fuzz
