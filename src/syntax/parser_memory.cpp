#include "syntax/parser_memory.h"

#include <tree_sitter/api.h>

#include <bit>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace epweave {
namespace {

constexpr std::size_t kFirstArenaBytes = std::size_t{1} << 18U;

thread_local ParserMemory* active_memory = nullptr;

// tree-sitter does not check what its allocator returns.
void* or_abort(void* block, std::size_t size) {
  if (block == nullptr && size > 0) std::abort();
  return block;
}

}  // namespace

void ParserMemory::install() {
  static constexpr auto kResize = [](void* block, std::size_t size) {
    return active_memory != nullptr ? active_memory->reallocate(block, size)
                                    : or_abort(std::realloc(block, size), size);
  };
  static std::once_flag once;
  std::call_once(once, [] {
    ts_set_allocator([](std::size_t size) { return kResize(nullptr, size); },
                     [](std::size_t count, std::size_t size) {
                       return std::memset(kResize(nullptr, count * size), 0, count * size);
                     },
                     kResize,
                     [](void* block) {
                       active_memory != nullptr ? active_memory->release(block) : std::free(block);
                     });
  });
}

ParserMemory::ParserMemory() : arena_(kFirstArenaBytes) {
  if (active_memory != nullptr) throw std::logic_error("one parse began within another");
  install();
  active_memory = this;
}

ParserMemory::~ParserMemory() { active_memory = nullptr; }

void* ParserMemory::allocate(std::size_t size) noexcept {
  const std::size_t size_class = std::bit_width(size + sizeof(Header) - 1);
  Header* header = free_[size_class];
  if (header != nullptr) {
    free_[size_class] = header->next_free;
  } else {
    header = static_cast<Header*>(arena_.allocate(std::size_t{1} << size_class, alignof(Header)));
  }
  header->size_class = size_class;
  return header + 1;
}

void* ParserMemory::reallocate(void* block, std::size_t size) noexcept {
  if (block == nullptr) return allocate(size);
  const Header* header = static_cast<Header*>(block) - 1;
  const std::size_t room = (std::size_t{1} << header->size_class) - sizeof(Header);
  if (size <= room) return block;
  void* larger = std::memcpy(allocate(size), block, room);
  release(block);
  return larger;
}

void ParserMemory::release(void* block) noexcept {
  if (block == nullptr) return;
  Header* header = static_cast<Header*>(block) - 1;
  header->next_free = std::exchange(free_[header->size_class], header);
}

}  // namespace epweave
