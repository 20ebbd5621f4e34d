#include "cli/build/package_copy.h"

#include <algorithm>
#include <set>

#include "cli/io/disk.h"
#include "cli/io/paths.h"
#include "contract/error.h"
#include "syntax/nodes.h"
#include "syntax/source_index.h"
#include "text/diff.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::string_view kInitFile = "__init__.py";

constexpr std::string_view kStandInForStockClasses = R"(
# transformers converts a stock checkpoint's keys only for classes that it takes for its own.
# Without this, the copy would load with newly initialised experts.
for _class in list(vars(_module).values()):
    if isinstance(_class, type) and _class.__module__.startswith(f"{__name__}."):
        if hasattr(_class, "is_custom_code"):
            _class.is_custom_code = classmethod(lambda cls: cls.is_remote_code())
)";

bool is_file(const std::string& path) { return kind_of(path) == FileKind::kFile; }

// "a.b" for a folder in the package a. Empty if it is in none.
std::string package_name(std::string_view folder) {
  std::string name;
  for (; !folder.empty() && is_file(concat(folder, kInitFile)); folder = folder_of(folder)) {
    const std::string_view own = folder.substr(folder_of(folder).size());
    name = concat(own.substr(0, own.size() - 1), name.empty() ? "" : ".", name);
  }
  return name;
}

class Copier {
 public:
  Copier(std::string_view root, const SiblingRewriter& rewrite) : root_(root), rewrite_(rewrite) {}

  PackageCopy run(const std::string& name, std::string_view text, const SourceOutcome& outcome) {
    wanted_.insert(name);
    add(name, text, outcome);
    while (!pending_.empty()) {
      const std::string sibling = pending_.back();
      pending_.pop_back();
      add_sibling(sibling);
    }
    const std::string stem = name.substr(0, name.rfind('.'));
    std::string init =
        concat("# Written by `epweave rewrite --out`.\nfrom .", stem, " import *  # noqa: F403\n");
    if (package_name(root_).starts_with("transformers.")) {
      init += concat("from . import ", stem, " as _module\n", kStandInForStockClasses);
    }
    copy_.files.emplace(kInitFile, std::move(init));
    copy_.files[stem + ".diff"] = copy_.patch;
    return std::move(copy_);
  }

 private:
  void add_sibling(const std::string& name) {
    const std::string text(FileReader().read(root_ + name));
    const SourceOutcome outcome = rewrite_(root_ + name, text);
    const auto error = std::ranges::find(outcome.findings, Severity::kError, &Finding::severity);
    if (error != outcome.findings.end()) {
      throw Error(error->code,
                  concat("in ", name, ", line ", error->location.line, ": ", error->cause));
    }
    copy_.sibling_blocks.insert(copy_.sibling_blocks.end(), outcome.blocks.begin(),
                                outcome.blocks.end());
    add(name, text, outcome);
  }

  void add(const std::string& name, std::string_view text, const SourceOutcome& outcome) {
    const std::string_view rewritten = outcome.edits.empty() ? text : outcome.text;
    const std::string result = apply_edits(rewritten, import_edits(name, rewritten));
    // The two kinds of edit add up to the result, unless a split method has an import in it.
    std::vector<Edit> edits = import_edits(name, text);
    edits.insert(edits.end(), outcome.edits.begin(), outcome.edits.end());
    try {
      edits = sorted_edits(edits);
    } catch (const EditConflict&) {
      edits.clear();
    }
    if (apply_edits(text, edits) != result) edits = {{{0, text.size()}, result}};
    copy_.patch += unified_diff(name, text, edits);
    copy_.edits += outcome.edits.size();
    copy_.files[name] = result;
  }

  // Asks for the module at `path` (from the root, without ".py") and the packages above it.
  bool want(const std::string& path) {
    bool found = false;
    const auto want_file = [&](const std::string& name) {
      found = is_file(root_ + name);
      if (found && wanted_.insert(name).second) pending_.push_back(name);
    };
    for (std::size_t at = path.find('/'); at != std::string::npos; at = path.find('/', at + 1)) {
      want_file(concat(path.substr(0, at + 1), kInitFile));
    }
    want_file(concat(path, '/', kInitFile));
    if (!found) want_file(path + ".py");
    return found;
  }

  std::vector<Edit> import_edits(const std::string& name, std::string_view text) {
    std::vector<Edit> edits;
    try {
      const SourceIndex index(text);
      for (const LogicalLine& line : index.lines()) {
        const std::vector<Span> words = words_in(index.masked(), line.code);
        const auto is = [&](std::size_t i, std::string_view word) {
          return i < words.size() && words[i].of(index.masked()) == word;
        };
        // Statements can share a line, so any `import` counts.
        for (std::size_t i = 0, from = words.size(); i < words.size(); ++i) {
          if (is(i, "from")) from = i;
          if (!is(i, "import")) continue;
          const std::size_t end = std::min(index.masked().find(';', words[i].end), line.code.end);
          const Span names{words[i].end, end};
          const bool has_from =
              from < i && index.masked().find(';', words[from].end) > words[i].begin;
          if (has_from)
            redirect(name, index.masked(), {words[from].end, words[i].begin}, names, edits);
          if (!has_from) redirect_plain(name, index.masked(), words[i], names, edits);
          from = words.size();
        }
      }
    } catch (const SourceError& error) {
      throw Error(codes::kCannotPublish,
                  concat("in ", name, ", line ", LineTable(text).locate(error.offset()).line, ": ",
                         error.what()));
    }
    return edits;
  }

  // A script imports the files beside it by their bare names, which a package cannot.
  bool is_bare_sibling(const std::string& name, const std::string& path) {
    return folder_of(name).empty() && !is_file(concat(root_, kInitFile)) && want(path);
  }

  void redirect_plain(const std::string& name, std::string_view masked, Span keyword, Span names,
                      std::vector<Edit>& edits) {
    const std::vector<Span> words = words_in(masked, names);
    if (!words.empty() && names.of(masked).find_first_of(".,") == std::string_view::npos &&
        is_bare_sibling(name, std::string(words[0].of(masked)))) {
      edits.push_back({{keyword.begin, keyword.begin}, "from . "});
    }
  }

  void redirect(const std::string& name, std::string_view masked, Span module, Span names,
                std::vector<Edit>& edits) {
    std::string written(module.of(masked));
    std::erase(written, ' ');
    const std::size_t dots = std::min(written.find_first_not_of('.'), written.size());
    std::string path = written.substr(dots);
    std::ranges::replace(path, '.', '/');
    if (dots == 0) {
      if (is_bare_sibling(name, path)) edits.push_back({module, concat(" .", written, ' ')});
      return;
    }
    std::string folder(folder_of(root_ + name));
    for (std::size_t i = 1; i < dots; ++i) folder.resize(folder_of(folder).size());
    if (folder.starts_with(root_)) {
      const std::string inside = folder.substr(root_.size()) + path;
      bool found = !inside.empty() && (inside.ends_with('/') || want(inside));
      for (const Span word : words_in(masked, names)) {
        found = want(concat(inside, path.empty() ? "" : "/", word.of(masked))) || found;
      }
      // An import that does not resolve in the original may be one that is allowed to fail.
      if (found || package_name(folder).empty()) return;
    }
    const std::string package = package_name(folder);
    if (package.empty()) {
      throw Error(codes::kCannotPublish,
                  concat(name, " imports from `", written, "`, which lies in no package"));
    }
    edits.push_back(
        {module, concat(' ', package, path.empty() ? "" : ".", written.substr(dots), ' ')});
  }

  std::string root_;
  const SiblingRewriter& rewrite_;
  PackageCopy copy_;
  std::set<std::string> wanted_;
  std::vector<std::string> pending_;
};

}  // namespace

PackageCopy copy_as_package(const std::string& path, std::string_view text,
                            const SourceOutcome& outcome, const SiblingRewriter& rewrite) {
  const std::string_view name = file_name_of(path);
  if (!name.ends_with(".py") || name.size() == 3 || (name[0] >= '0' && name[0] <= '9') ||
      !std::ranges::all_of(name.substr(0, name.size() - 3), is_word_byte)) {
    throw Error(codes::kCannotPublish, concat("Python cannot import a file named `", name, '`'));
  }
  return Copier(folder_of(path), rewrite).run(std::string(name), text, outcome);
}

}  // namespace epweave
