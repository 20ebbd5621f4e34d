#include "rewrite/file_editor.h"

#include <algorithm>

#include "rewrite/class_editor.h"
#include "rewrite/function_editor.h"
#include "text/lines.h"

namespace epweave {
namespace {

bool is_skip_comment(std::string_view comment) {
  std::string tight(comment);
  std::erase_if(tight, [](char byte) { return byte == ' ' || byte == '\t'; });
  return tight.find("#epweave:skip") != std::string::npos;
}

}  // namespace

bool FileEditor::looks_rewritten(const Definition& definition) const {
  return definition.is_class ? ClassEditor::looks_rewritten(index_, definition)
                             : FunctionEditor::looks_rewritten(index_, definition);
}

bool FileEditor::is_installed(const Definition& function) const {
  return std::ranges::any_of(installs_, [&](const Install& install) {
    return install.attribute->text == "forward" &&
           index_.module_function_named(install.function->text) == &function;
  });
}

// In the class, outside any class nested in it, or in the comments right above it.
bool FileEditor::has_skip_comment(const Definition& definition) const {
  const std::string_view source = index_.source();
  const std::size_t first_line = index_.line_at(definition.span.begin);
  const auto reach_of = [&](const Definition& owner, std::size_t line) {
    const Definition& last = *FunctionEditor::original_of(index_, owner);
    return Span{line == 0 ? 0 : index_.lines()[line - 1].whole.end,
                std::max(owner.span.end, last.span.end)};
  };
  for (const Span comment : index_.comments_in(reach_of(definition, first_line))) {
    if (!is_skip_comment(comment.of(source))) continue;
    const bool nested = std::ranges::any_of(definition.members, [&](const Definition* member) {
      return member->is_class &&
             reach_of(*member, index_.line_at(member->span.begin)).contains(comment);
    });
    // An indented comment above the class is the last line of whatever precedes it.
    const std::size_t column = comment.begin - line_begin(source, comment.begin);
    const bool ours = comment.begin >= definition.span.begin ||
                      column <= index_.indent_of(index_.lines()[first_line]).size();
    if (ours && !nested) return true;
  }
  return false;
}

const Editor& FileEditor::of(const Definition& definition) {
  std::unique_ptr<Editor>& editor = editors_[&definition];
  if (editor == nullptr && definition.is_class) {
    editor = std::make_unique<ClassEditor>(index_, definition);
  } else if (editor == nullptr) {
    editor = std::make_unique<FunctionEditor>(index_, definition, installs_);
  }
  return *editor;
}

std::string FileEditor::original_text() {
  std::vector<Edit> edits;
  for (const Definition& definition : index_.definitions()) {
    if (looks_rewritten(definition)) of(definition).undo(edits);
  }
  return apply_edits(index_.source(), std::move(edits));
}

std::string original_text_of(std::string_view source) {
  const SourceIndex index(source);
  return FileEditor(index).original_text();
}

}  // namespace epweave
