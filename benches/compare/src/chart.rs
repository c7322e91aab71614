//! The medians as bars, in SVG.

use crate::rivals::OURS;
use crate::samples::Table;

const PANEL_WIDTH: usize = 420;
const PANEL_HEIGHT: usize = 150;
const LONGEST_BAR: f64 = 210.0;

pub fn draw(tables: &[Table]) -> String {
    let (width, height) = (2 * PANEL_WIDTH, tables.len().div_ceil(2) * PANEL_HEIGHT + 20);
    let panels: String = tables.iter().enumerate().map(panel).collect();
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' \
         font-family='sans-serif' font-size='13' fill='#222'>\n\
         <rect width='{width}' height='{height}' fill='#fff'/>\n{panels}</svg>\n"
    )
}

fn panel((index, table): (usize, &Table)) -> String {
    let (x, y) = (index % 2 * PANEL_WIDTH + 16, index / 2 * PANEL_HEIGHT + 26);
    let largest = table.rows.iter().map(|(rival, _)| table.median(rival)).fold(0.0, f64::max);
    let bar = |(row, (rival, _)): (usize, &(&str, Vec<f64>))| {
        let (median, top) = (table.median(rival), 14 + row * 26);
        let (length, baseline) = (median / largest * LONGEST_BAR, top + 14);
        let colour = if rival.starts_with(OURS) { "#1f6f5c" } else { "#b4bcc4" };
        format!(
            "<text y='{baseline}'>{rival}</text>\
             <rect x='120' y='{top}' width='{length:.0}' height='19' fill='{colour}'/>\
             <text x='{:.0}' y='{baseline}'>{median:.*}</text>\n",
            length + 126.0,
            table.decimals
        )
    };
    let bars: String = table.rows.iter().enumerate().map(bar).collect();
    format!(
        "<g transform='translate({x} {y})'><text font-weight='bold'>{}</text>\n{bars}</g>\n",
        table.title
    )
}
