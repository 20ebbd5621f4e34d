#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "rewrite/editor.h"
#include "rewrite/installs.h"

namespace epweave {

// The editors of one file's classes, and of its functions that are bound as a `forward`.
class FileEditor {
 public:
  explicit FileEditor(const SourceIndex& index) : index_(index), installs_(find_installs(index)) {}

  // These parse nothing.
  [[nodiscard]] bool looks_rewritten(const Definition& definition) const;
  [[nodiscard]] bool is_installed(const Definition& function) const;
  [[nodiscard]] bool has_skip_comment(const Definition& definition) const;

  // Throws Refusal if what an earlier run left there cannot be understood.
  const Editor& of(const Definition& definition);
  // The whole file with all generated code taken out.
  std::string original_text();

 private:
  const SourceIndex& index_;
  std::vector<Install> installs_;
  std::map<const Definition*, std::unique_ptr<Editor>> editors_;
};

// Throws SourceError or Refusal.
std::string original_text_of(std::string_view source);

}  // namespace epweave
