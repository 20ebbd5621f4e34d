// Files, their globals, and imports.

#include <algorithm>
#include <ranges>

#include "contract/error.h"
#include "contract/rule_file.h"
#include "syntax/nodes.h"
#include "text/strings.h"
#include "trace/interpreter.h"

namespace epweave::trace {
namespace {

constexpr std::string_view kLibraryFolder = "plan/";
constexpr std::string_view kLibrarySuffix = ".py.txt";

std::string_view parent_of(std::string_view path) {
  if (path.ends_with('/')) path.remove_suffix(1);
  return path.substr(0, path.rfind('/') + 1);
}

std::string_view root_of(std::string_view dotted) { return dotted.substr(0, dotted.find('.')); }

// The names that a line outside any definition may bind or change.
std::vector<std::string_view> bound_names(const SourceIndex& index, const LogicalLine& line) {
  const std::string_view code = line.code.of(index.masked());
  // Up to the last `=` of a chain, or else up to the attribute, item or call.
  const std::string_view plain = code.substr(0, code.find_first_of("(.["));
  const std::size_t stop = std::min(plain.rfind('='), plain.size());
  const bool imports = code.starts_with("import ") || code.starts_with("from ");
  std::vector<std::string_view> names;
  for (const Span word : words_in(index.masked(), line.code)) {
    if (imports || word.end <= line.code.begin + stop) names.push_back(word.of(index.source()));
  }
  if (imports && code.ends_with('*')) names.emplace_back("*");
  if (!names.empty() && is_one_of(names[0], {"if", "elif", "while", "assert"})) return {};
  return names;
}

void outline(Unit& unit) {
  const SourceIndex& index = unit.index;
  std::map<std::size_t, const Definition*> definitions;
  for (const Definition& found : index.definitions()) definitions[found.header_line] = &found;
  bool decorated = false;
  for (std::size_t i = 0; i < index.lines().size(); ++i) {
    const LogicalLine& line = index.lines()[i];
    const std::string_view code = line.code.of(index.masked());
    const std::string_view first = code.substr(0, code.find_first_of(" :"));
    const bool continues = decorated || is_one_of(first, {"elif", "else", "except", "finally"});
    if (unit.statements.empty() || (line.depth == 0 && !continues)) {
      unit.statements.push_back({line.whole});
    }
    decorated = code.starts_with('@');
    const std::size_t number = unit.statements.size() - 1;
    if (const auto found = definitions.find(i); found != definitions.end()) {
      unit.binders[found->second->name].push_back(number);
      i = found->second->end_line - 1;
    } else if (!decorated) {
      for (const auto name : bound_names(index, line)) unit.binders[name].push_back(number);
    }
    unit.statements.back().span.end = index.lines()[i].whole.end;
  }
}

Error unreadable(const SourceFile& file, const SourceError& error) {
  return {error.code() == codes::kLimit ? codes::kLimit : codes::kSyntax, error.what(), file.path,
          LineTable(file.text).locate(error.offset())};
}

}  // namespace

Interpreter::Interpreter(SourceLoader loader,
                         std::function<bool(std::string_view)> describes_experts)
    : loader_(std::move(loader)), describes_experts_(std::move(describes_experts)) {
  for (RuleFile& file : builtin_rule_files()) {
    if (file.path.starts_with(kLibraryFolder) && file.path.ends_with(kLibrarySuffix)) {
      add_library({std::move(file.path), std::move(file.text)});
    }
  }
}

Error Interpreter::error(const Code& code, const Reason& reason, const std::string& cause) {
  if (reason.unit == nullptr) return {code, cause};
  const SourceFile& file = reason.unit->file;
  return {code, cause, file.path, LineTable(file.text).locate(reason.offset)};
}

Unit& Interpreter::open(const SourceFile& file) {
  std::unique_ptr<Unit>& unit = units_[file.path];
  if (unit) return *unit;
  try {
    unit = std::make_unique<Unit>(file);
  } catch (const SourceError& failure) {
    throw unreadable(file, failure);
  }
  for (const BlockSummary& block : file.blocks) {
    if (unit->index.module_function_named(block.class_name) == nullptr) continue;
    throw Error(
        codes::kCannotTell,
        concat("cannot tell which modules are given `", block.class_name, "` as their forward"),
        file.path, block.location);
  }
  outline(*unit);
  unit->globals = make(Kind::kFrame);
  unit->globals->unit = unit.get();
  unit->globals->set("__name__", std::string_view(file.path));
  return *unit;
}

Unit* Interpreter::load(const std::string& path) {
  const SourceFile* file = loader_(path);
  return file == nullptr ? nullptr : &open(*file);
}

void Interpreter::add_library(const SourceFile& file) {
  Unit& unit = open(library_files_.emplace_back(file));
  unit.is_library = true;
  libraries_[root_of(std::string_view(unit.file.path).substr(kLibraryFolder.size()))] = &unit;
}

Unit& Interpreter::library(std::string_view name) { return *libraries_.at(name); }

void Interpreter::run_top_level(Unit& unit, Unit::Statement& statement) {
  if (std::exchange(statement.has_run, true)) return;
  // It would have run at import, so no path that is now being tried may take it back.
  std::vector<Journal> journals = std::exchange(journals_, {});
  const bool was_at_top_level = std::exchange(at_top_level_, true);
  const Reason here = here_;
  try {
    run(unit.index.parse(statement.span).root(), *unit.globals);
  } catch (const SourceError& failure) {
    throw unreadable(unit.file, failure);
  } catch (const Unfollowed& unfollowed) {
    throw error(codes::kCannotTell, *unfollowed.reason, unfollowed.reason->text);
  } catch (const Raised& raised) {
    throw error(codes::kCannotTell, *raised.reason, raised.reason->text);
  }
  here_ = here;
  at_top_level_ = was_at_top_level;
  journals_ = std::move(journals);
}

std::optional<Value> Interpreter::global(Unit& unit, std::string_view name) {
  const auto run_binders = [&](std::string_view bound) {
    const auto found = unit.binders.find(bound);
    if (found == unit.binders.end()) return;
    for (const std::size_t number : found->second) run_top_level(unit, unit.statements[number]);
  };
  run_binders(name);
  if (const Value* value = unit.globals->find(name)) return *value;
  if (!unit.binders.contains("*")) return std::nullopt;
  run_binders("*");
  const Step step(*this);
  for (const Value& starred : std::vector(unit.globals->items)) {
    Object& module = *as_object(starred);
    if (module.kind == Kind::kSourceModule && module.unit != nullptr) {
      if (const auto value = global(*module.unit, name)) return value;
    }
  }
  return std::nullopt;
}

Value Interpreter::look_up(std::string_view name, Object& frame) {
  for (const Object* scope = &frame; scope != frame.unit->globals; scope = scope->outer) {
    if (const Value* value = scope->find(name)) return *value;
  }
  if (const auto value = global(*frame.unit, name)) return *value;
  if (const auto value = global(library("builtins"), name)) return *value;
  if (is_native(name) && (frame.unit->is_library || !name.starts_with('_'))) {
    Object*& native = natives_[name];
    if (native == nullptr) native = make(Kind::kNative);
    native->name = name;
    return native;
  }
  return external(concat("builtins.", name));
}

Value Interpreter::external(std::string_view dotted) {
  if (const auto known = externals_.find(dotted); known != externals_.end()) return known->second;
  Object* object = make(Kind::kExternal);
  object->name = keep(std::string(dotted));
  externals_[object->name] = object;
  return object;
}

Value Interpreter::import_module(std::string_view dotted, const Unit& from) {
  const std::size_t dots = std::min(dotted.find_first_not_of('.'), dotted.size());
  std::string relative(dotted.substr(dots));
  std::ranges::replace(relative, '.', '/');
  const auto module_at = [&](std::string_view folder) -> Object* {
    const std::string stem = concat(folder, relative);
    const std::string inside = relative.empty() ? stem : stem + '/';
    // A package's __init__.py is read only if a name in it is wanted.
    Unit* unit = relative.empty() ? nullptr : load(stem + ".py");
    if (unit == nullptr && dots == 0 && loader_(inside + "__init__.py") == nullptr) return nullptr;
    Object* module = make(Kind::kSourceModule);
    module->unit = unit;
    module->name = keep(inside);
    return module;
  };

  std::string_view folder = parent_of(from.file.path);
  if (dots > 0) {
    for (std::size_t i = 1; i < dots; ++i) folder = parent_of(folder);
    // In transformers, the library describes all but the models' own folders.
    const bool is_auto = root_of(dotted.substr(dots)) == "auto";
    const std::string_view top = is_auto ? parent_of(folder) : folder;
    if (dots > 1 && !relative.starts_with("models") && top.ends_with("/transformers/")) {
      return external("transformers");
    }
    return module_at(folder);
  }
  const std::string_view root = root_of(dotted);
  if (from.is_library || is_one_of(root, {"torch", "transformers"}) || is_standard(root)) {
    return external(dotted);
  }
  for (; !folder.empty(); folder = parent_of(folder)) {
    // Other installed packages are not followed.
    const bool is_installed = folder.ends_with("-packages/");
    if (is_installed && !from.file.path.starts_with(concat(folder, root, '/'))) break;
    if (Object* module = module_at(folder)) return module;
    if (is_installed) break;
  }
  return external(concat("unseen.", dotted));
}

bool Interpreter::is_standard(std::string_view package) {
  const Object* covered = as_sequence(*global(library("standard"), "PACKAGES"));
  return std::ranges::count(covered->items, Value(package)) > 0;
}

Value Interpreter::module_member(Object& module, std::string_view name) {
  if (module.kind == Kind::kExternal) {
    const auto described = libraries_.find(root_of(module.name));
    Unit& unit = described == libraries_.end() ? library("standard") : *described->second;
    if (described != libraries_.end() || is_standard(root_of(module.name))) {
      if (const auto value = global(unit, name)) return *value;
    }
    return external(concat(module.name, '.', name));
  }
  if (module.unit != nullptr) {
    if (const auto value = global(*module.unit, name)) return *value;
  } else if (Unit* file = load(concat(module.name, name, ".py"))) {
    Object* inner = make(Kind::kSourceModule);
    inner->unit = file;
    return inner;
  } else if (Unit* package = load(concat(module.name, "__init__.py"))) {
    if (const auto value = global(*package, name)) return *value;
  }
  // A lazy package, such as those of transformers, or a module that is not at hand.
  if (const auto value = global(library("transformers"), name)) return *value;
  return external(concat("unseen.", name));
}

void Interpreter::import_names(const Node& statement, Object& frame) {
  const Node* from = statement.find("module_name");
  const Value module = from == nullptr ? Value() : import_module(from->text, *frame.unit);
  for (const Node* child : statement.children) {
    if (child->is("wildcard_import")) frame.unit->globals->items.push_back(module);
    if (child->field != "name") continue;
    const Node* alias = child->find("alias");
    std::string_view name = alias != nullptr ? child->get("name").text : child->text;
    if (from == nullptr && alias == nullptr) name = root_of(name);
    const Value value = from == nullptr ? import_module(name, *frame.unit)
                                        : module_member(*as_object(module), name);
    changing(frame).set(alias != nullptr ? alias->text : name, value);
  }
}

Object* Interpreter::config_class(const Unit& neighbour, std::string_view model_type) {
  const auto search = [&](Unit* unit) -> Object* {
    if (unit == nullptr) return nullptr;
    // Where a part has the type of the whole, the whole comes later.
    for (const Definition& definition : unit->index.definitions() | std::views::reverse) {
      if (!definition.is_class || definition.parent != nullptr ||
          definition.span.of(unit->index.masked()).find("model_type") == std::string_view::npos) {
        continue;
      }
      Object* type = as_object(global(*unit, definition.name).value_or(None()), Kind::kClass);
      const Value* own = type == nullptr ? nullptr : type->find("model_type");
      if (own != nullptr && *own == Value(model_type)) return type;
    }
    return nullptr;
  };
  const std::string_view folder = parent_of(neighbour.file.path);
  if (Object* type = search(load(neighbour.file.path))) return type;
  if (!std::ranges::all_of(model_type, is_word_byte)) return nullptr;
  // A part's type extends that of its folder, as "x_text" does "x".
  for (std::string_view stem = model_type; !stem.empty();) {
    for (const auto& place : {std::string(folder), concat(parent_of(folder), stem, '/')}) {
      if (Object* type = search(load(concat(place, "configuration_", stem, ".py")))) return type;
    }
    stem = stem.substr(0, stem.find('_') == std::string_view::npos ? 0 : stem.rfind('_'));
  }
  return nullptr;
}

}  // namespace epweave::trace
