//! Aligned columns of untrusted text.

use crate::text::Safe;
use std::fmt;

/// A heading that starts with `>` aligns its column to the right.
pub struct Table<const N: usize> {
    headings: [&'static str; N],
    rows: Vec<[String; N]>,
    omitted: usize,
    indent: usize,
}

impl<const N: usize> Table<N> {
    pub fn new(headings: [&'static str; N], rows: impl IntoIterator<Item = [String; N]>) -> Self {
        let rows = rows.into_iter().map(|row| row.map(|cell| Safe(&cell).to_string())).collect();
        Self { headings, rows, omitted: 0, indent: 0 }
    }

    /// Shows the first `limit` of `items`, indented, and says how many more there are.
    pub fn top<T>(
        headings: [&'static str; N],
        items: &[T],
        limit: usize,
        row: impl Fn(&T) -> [String; N],
    ) -> Self {
        Self {
            omitted: items.len().saturating_sub(limit),
            indent: 2,
            ..Self::new(headings, items.iter().take(limit).map(row))
        }
    }
}

impl<const N: usize> fmt::Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let headings = self.headings.map(|heading| heading.trim_start_matches('>').to_owned());
        let lines = || std::iter::once(&headings).chain(&self.rows);
        // A column with nothing in it is left out.
        let columns = (0..N).filter(|column| self.rows.iter().any(|row| !row[*column].is_empty()));
        let widths: Vec<_> = columns
            .map(|column| (column, lines().map(|row| row[column].chars().count()).max()))
            .collect();
        for row in lines() {
            let mut line = " ".repeat(self.indent);
            for (column, width) in &widths {
                let (cell, width) = (&row[*column], width.unwrap_or(0).min(200));
                line += &if self.headings[*column].starts_with('>') {
                    format!("{cell:>width$}  ")
                } else {
                    format!("{cell:width$}  ")
                };
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        if self.omitted > 0 {
            writeln!(f, "{}and {} more", " ".repeat(self.indent), self.omitted)?;
        }
        Ok(())
    }
}
