#include "trace/traced_tree.h"

#include <algorithm>

#include "syntax/nodes.h"
#include "text/strings.h"
#include "trace/interpreter.h"
#include "trace/tree_reader.h"

namespace epweave {
namespace {

using trace::Kind;
using trace::Object;
using trace::Value;

// Empty unless the key holds a string.
std::string_view string_at(const JsonField& object, std::string_view key) {
  const auto field = object.find(key);
  const bool is_string = field && std::holds_alternative<std::string_view>(field->scalar());
  return is_string ? field->string() : std::string_view();
}

// "Class" from an `auto_map` entry such as "owner/repository--module.Class".
std::string auto_class(const JsonField& config, std::string_view key) {
  const auto map = config.find("auto_map");
  const std::string_view entry = map ? string_at(*map, key) : "";
  return std::string(entry.substr(entry.rfind('.') + 1));
}

class ModelBuilder {
 public:
  ModelBuilder(const JsonField& config, const ModelSource& source, trace::Interpreter& interpreter)
      : config_(config), source_(source), interpreter_(interpreter) {}

  Value build() {
    Object& type = model_class();
    Object& values = *trace::as_object(interpreter_.from_json(config_));
    const std::vector<const Node*> parameters = constructor_parameters(type);
    const auto name_of = [](const Node* parameter) {
      return find_node(*parameter, [](const Node& node) { return node.is("identifier"); })->text;
    };
    trace::Arguments arguments;
    for (const Node* parameter : parameters) {
      const std::string_view name = name_of(parameter);
      const auto key = std::ranges::find(values.keys, Value(name));
      if (key != values.keys.end()) {
        arguments.keywords.emplace_back(name, values.items[key - values.keys.begin()]);
      } else if (parameter == parameters.front() &&
                 (parameter->find("value") == nullptr || name == "config")) {
        return interpreter_.call(&type, {{make_config(type, *parameter, values)}});
      }
    }
    return interpreter_.call(&type, arguments);
  }

 private:
  Object* class_named(std::string_view name) {
    Object* found = nullptr;
    for (const std::string& path : source_.files) {
      const SourceFile* file = source_.loader(path);
      if (name.empty() || file == nullptr || file->text.find(name) == std::string::npos) continue;
      trace::Unit& unit = *interpreter_.load(path);
      if (unit.index.class_named(name) == nullptr) continue;
      if (found != nullptr) {
        throw Error(codes::kNoSource,
                    concat('`', name, "` is defined both here and in ", found->unit->file.path),
                    path);
      }
      found = trace::as_object(interpreter_.global(unit, name).value_or(Value()), Kind::kClass);
    }
    return found;
  }

  Object& model_class() {
    std::vector<std::string> names{source_.class_name};
    if (source_.class_name.empty()) {
      if (config_.has("architectures")) names = config_["architectures"].strings();
      for (const auto* key : {"AutoModelForCausalLM", "AutoModel"}) {
        names.push_back(auto_class(config_, key));
      }
      std::erase(names, "");
    }
    for (const std::string& name : names) {
      if (Object* type = class_named(name)) return *type;
    }
    if (!names.empty()) {
      throw Error(codes::kNoSource,
                  concat("the source defines no class `", names[0], "`; --class names another"));
    }
    return outermost_class();
  }

  // Of the classes that could build a block, the one that no other mentions.
  Object& outermost_class() {
    std::vector<Object*> holders;
    for (const std::string& path : source_.files) {
      trace::Unit* unit = interpreter_.load(path);
      if (unit == nullptr) continue;
      for (const Definition& definition : unit->index.definitions()) {
        if (!definition.is_class || definition.parent != nullptr) continue;
        const Value value = interpreter_.global(*unit, definition.name).value_or(Value());
        Object* type = trace::as_object(value, Kind::kClass);
        if (type != nullptr && interpreter_.risk_of(type) == trace::Risk::kBlocks) {
          holders.push_back(type);
        }
      }
    }
    if (holders.empty()) throw Error(codes::kNoBoundary, "the source has no MoE block");
    std::vector<Object*> outermost = holders;
    std::erase_if(outermost, [&](const Object* type) {
      return std::ranges::any_of(holders, [&](const Object* other) {
        return other != type &&
               find_node(*other->node, [&](const Node& n) { return n.text == type->name; });
      });
    });
    const auto is_block = [](const Object* type) {
      return !trace::Interpreter::blocks_of(*type).empty();
    };
    if (!std::ranges::all_of(outermost, is_block)) std::erase_if(outermost, is_block);
    if (outermost.size() == 1) return *outermost[0];
    std::vector<std::string_view> names;
    std::vector<Object*> causal;
    for (Object* type : outermost.empty() ? holders : outermost) {
      names.push_back(type->name);
      if (type->name.ends_with("ForCausalLM")) causal.push_back(type);
    }
    if (causal.size() == 1) return *causal[0];
    throw Error(codes::kCannotTell,
                concat("config.json has no `architectures`; choose with --class among ",
                       join(names, ", ")));
  }

  static std::vector<const Node*> constructor_parameters(const Object& type) {
    for (const Object* base : type.lineage) {
      const Value* own = base->find("__init__");
      const Object* function = own == nullptr ? nullptr : trace::as_object(*own, Kind::kFunction);
      if (function == nullptr) continue;
      const auto& written = function->node->get("parameters").children;
      std::vector<const Node*> parameters(written.begin(), written.end());
      std::erase_if(parameters, [](const Node* node) {
        return node->is({"keyword_separator", "positional_separator", "dictionary_splat_pattern"});
      });
      if (!parameters.empty()) parameters.erase(parameters.begin());
      return parameters;
    }
    return {};
  }

  Object* config_class(const Object& model, const Node& parameter) {
    if (Object* type = class_named(auto_class(config_, "AutoConfig"))) return type;
    if (const auto model_type = string_at(config_, "model_type"); !model_type.empty()) {
      if (Object* type = interpreter_.config_class(*model.unit, model_type)) return type;
    }
    for (const Object* base : model.lineage) {
      const Value* declared = base->find("config_class");
      if (declared != nullptr) return trace::as_object(*declared, Kind::kClass);
    }
    const Node* annotation = parameter.find("type");
    if (annotation == nullptr || annotation->text.find_first_of("\"'") != std::string_view::npos) {
      return nullptr;
    }
    return trace::as_object(interpreter_.evaluate(*annotation, *model.outer), Kind::kClass);
  }

  Value make_config(const Object& model, const Node& parameter, const Object& values) {
    Object* type = config_class(model, parameter);
    trace::Arguments arguments;
    for (std::size_t i = 0; i < values.keys.size(); ++i) {
      arguments.keywords.emplace_back(*trace::as_string(values.keys[i]), values.items[i]);
    }
    if (type != nullptr && !type->unit->is_library) return interpreter_.call(type, arguments);
    return interpreter_.call(
        *interpreter_.global(interpreter_.library("transformers"), "_UnseenConfig"), arguments);
  }

  const JsonField& config_;
  const ModelSource& source_;
  trace::Interpreter& interpreter_;
};

template <typename Build>
ModelTree read_built(const JsonField& config, const ModelSource& source, const ModelKeys& keys,
                     const Build& build) {
  trace::Interpreter interpreter(
      source.loader, [&](std::string_view name) { return keys.means("experts", name); });
  const auto stopped = [](const trace::Reason& reason) {
    return trace::Interpreter::error(codes::kCannotTell, reason, reason.text);
  };
  try {
    ModelTree tree = trace::read_tree(interpreter, build(interpreter), keys,
                                      routing_of(config, keys), source.on_module);
    complete_from_config(config, keys, tree);
    for (TreeBlock& block : tree.blocks) block.counts.push_back(keys.find(config, "experts"));
    return tree;
  } catch (const trace::Raised& raised) {
    throw stopped(*raised.reason);
  } catch (const trace::Unfollowed& unfollowed) {
    throw stopped(*unfollowed.reason);
  }
}

}  // namespace

Routing routing_of(const JsonField& config, const ModelKeys& keys) {
  const std::int64_t narrowed = keys.find(config, "expert_input_size");
  const JsonField scope = keys.scopes(config).front();
  return {.top_k = keys.find(config, "top_k"),
          .row_width = narrowed > 0 ? narrowed : keys.find(config, "hidden_size"),
          .groups = keys.find(config, "expert_groups"),
          .chosen_groups = keys.find(config, "chosen_groups"),
          .is_clamped = std::ranges::any_of(
              keys.names("clamps"), [&](const std::string& name) { return scope.has(name); })};
}

void complete_from_config(const JsonField& config, const ModelKeys& keys, ModelTree& tree) {
  if (tree.hidden_size == 0) tree.hidden_size = keys.find(config, "hidden_size");
  const Dimensions given =
      dimensions_of([&](auto quantity) { return keys.find(config, quantity); });
  const std::int64_t vocabulary = tree.dimensions.vocabulary;
  if (tree.dimensions.heads == 0) tree.dimensions = given;
  tree.dimensions.vocabulary = vocabulary > 0 ? vocabulary : given.vocabulary;
}

ModelTree trace_model(const JsonField& config, const ModelSource& source, const ModelKeys& keys) {
  return read_built(config, source, keys, [&](trace::Interpreter& interpreter) {
    return ModelBuilder(config, source, interpreter).build();
  });
}

ModelTree estimate_model(const JsonField& config, const ModelKeys& keys) {
  for (const std::string_view quantity : {"experts", "hidden_size", "layers", "expert_width"}) {
    if (keys.find(config, quantity) > 0) continue;
    throw Error(codes::kNoSource, concat("there is no source, and the config has none of `",
                                         join(keys.names(quantity), "`, `"), '`'));
  }
  const SourceLoader nothing = [](const std::string&) { return nullptr; };
  ModelTree tree =
      read_built(config, {nothing, {}, {}}, keys, [&](trace::Interpreter& interpreter) {
        Object* sizes = interpreter.make(Kind::kDict);
        for (const auto& entry : keys.all()) {
          sizes->keys.emplace_back(entry.first);
          sizes->items.emplace_back(keys.find(config, entry.first));
        }
        return interpreter.call(*interpreter.global(interpreter.library("estimate"), "Estimate"),
                                {{interpreter.from_json(keys.scopes(config).front()), sizes}});
      });
  if (!tree.gaps.empty()) {
    throw Error(codes::kNoSource,
                "there is no source, and the config's keys do not show its layers");
  }
  constexpr std::string_view kExperts = ".experts.up";
  for (const Weight& weight : tree.weights) {
    if (!weight.name.ends_with(kExperts)) continue;
    TreeBlock& block = tree.blocks.emplace_back();
    block.fqn = weight.name.substr(0, weight.name.size() - kExperts.size());
    block.experts = {"experts"};
    block.routing = routing_of(config, keys);
  }
  return tree;
}

}  // namespace epweave
