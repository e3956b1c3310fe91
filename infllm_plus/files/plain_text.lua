-- A pandoc filter. Its plain writer would pad tables, drop titles and raw cells, and print every form of an output.
local stringify = pandoc.utils.stringify

local function content(element) return element.content end

-- One line for each row, with bars between the cells.
local function rows(grid)
  local lines = pandoc.List()
  local function add(some)
    for _, row in ipairs(some) do
      local cells = row.cells:map(function(cell)
        return pandoc.write(pandoc.Pandoc(cell.contents), "plain", { wrap_text = "none" }):gsub("%s+$", "") .. ""
      end)
      lines:insert(table.concat(cells, " | "))
    end
  end
  add(grid.head.rows)
  for _, body in ipairs(grid.bodies) do add(body.head) add(body.body) end
  add(grid.foot.rows)
  return grid.caption.long .. { pandoc.Plain(pandoc.RawInline("plain", table.concat(lines, "\n"))) }
end

-- A notebook keeps a raw cell, and each form of an output, as a raw block.
local function notebook_part(div)
  if not (div.classes:includes("raw") or div.classes:includes("output")) then return nil end
  local forms = {}
  for _, block in ipairs(div.content) do
    local is_stand_in = block.text and block.text:find("^<IPython%.[%w.]+ object>")
    if block.text and not is_stand_in then forms[block.format or "text"] = block.text end
  end
  local text = forms.text or forms.markdown or forms.latex or forms.ipynb or forms.rst
  if text then return pandoc.CodeBlock((text:gsub("\27%[[%d;]*m", ""))) end
  return forms.html and pandoc.read(forms.html, "html-native_divs+raw_html").blocks or div.content:filter(function(block)
    return block.t == "CodeBlock"
  end)
end

local function with_title(document)
  for _, key in ipairs { "abstract", "date", "author", "subtitle", "title" } do
    local value = document.meta[key]
    if value then
      local values = pandoc.utils.type(value) == "List" and value or pandoc.List { value }
      document.blocks:insert(1, pandoc.Para(table.concat(values:map(stringify), ", ")))
    end
  end
  return document
end

return {
  { Div = notebook_part },
  {
    SmallCaps = content,
    Image = function(image) return image.caption end,
    Math = function(math) return pandoc.Str("$" .. math.text .. "$") end,
  },
  { Table = rows, Pandoc = with_title },
}
