#include "cli/planning/safetensors_files.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <ranges>
#include <set>

#include "cli/io/disk.h"
#include "contract/error.h"
#include "contract/json.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::uint64_t kLongestHeader = 100'000'000;  // As in the safetensors library.

std::string read_header(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error(codes::kUnreadable, "cannot read the file");
  std::array<char, sizeof(std::uint64_t)> prefix{};
  if (!file.read(prefix.data(), prefix.size())) {
    throw Error(codes::kBadHeader, "the file is too short to have a header");
  }
  if (std::string_view(prefix.data(), prefix.size()) == "version ") {
    throw Error(codes::kBadHeader, "this is a Git LFS pointer, and not the checkpoint");
  }
  std::uint64_t length = 0;
  for (const char byte : prefix | std::views::reverse) {
    length = length << 8U | static_cast<unsigned char>(byte);
  }
  if (length > kLongestHeader) {
    throw Error(codes::kBadHeader, concat("the header claims to be ", length, " bytes long"));
  }
  std::string header(length, '\0');
  if (!file.read(header.data(), std::ssize(header))) {
    throw Error(codes::kBadHeader, "the file ends inside its header");
  }
  return header;
}

// A folder may hold the same weights in two layouts. The order is that of transformers.
std::set<std::string> shards_in(const std::string& folder) {
  if (kind_of(folder + "model.safetensors") == FileKind::kFile) return {"model.safetensors"};
  std::set<std::string> shards;
  const std::string index = folder + "model.safetensors.index.json";
  if (kind_of(index) == FileKind::kFile) {
    about_file(index, [&] {
      const JsonField document = parse_json(read_whole_file(index), codes::kBadHeader);
      for (const auto& entry : document["weight_map"].members()) {
        shards.insert(entry.second.string());
      }
    });
    return shards;
  }
  for (const FolderEntry& entry : list_folder(folder)) {
    if (entry.name.ends_with(".safetensors")) shards.insert(entry.name);
  }
  return shards;
}

}  // namespace

std::vector<StoredTensor> read_safetensors_headers(const std::string& folder) {
  std::vector<StoredTensor> tensors;
  for (const std::string& shard : shards_in(folder)) {
    const std::string path = folder + shard;
    if (kind_of(path) != FileKind::kFile) return {};
    std::ranges::move(about_file(path, [&] { return parse_safetensors_header(read_header(path)); }),
                      std::back_inserter(tensors));
  }
  return tensors;
}

}  // namespace epweave
