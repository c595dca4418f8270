//! The date that a template's `strftime_now` gives. It never comes from the clock, so that the same
//! command gives the same tokens on every day.

use std::str::FromStr;

const MONTHS: &str =
    "January February March April May June July August September October November December";
const WEEKDAYS: &str = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday";

/// Midnight of a day in the Gregorian calendar. Months and days count from 1.
#[derive(Clone, Copy, Debug)]
pub struct Date {
    year: usize,
    month: usize,
    day: usize,
}

impl Default for Date {
    /// Returns the date that Llama 3's templates use where there is no clock.
    fn default() -> Self {
        Self { year: 2024, month: 7, day: 26 }
    }
}

impl FromStr for Date {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers: Option<Vec<usize>> = text.split('-').map(|x| x.parse().ok()).collect();
        if let Some(&[year @ 1000..=9999, month @ 1..=12, day]) = numbers.as_deref()
            && (1..=month_lengths(year)[month - 1]).contains(&day)
        {
            return Ok(Self { year, month, day });
        }
        Err(format!("the variable `now` must be a date such as 2025-12-31, and not {text:?}"))
    }
}

fn month_lengths(year: usize) -> [usize; 12] {
    let is_leap = year.is_multiple_of(if year.is_multiple_of(100) { 400 } else { 4 });
    [31, 28 + usize::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
}

impl Date {
    /// Formats the date as C's `strftime` does in English.
    pub fn format(self, pattern: &str) -> Result<String, String> {
        let Self { year, month, day } = self;
        let day_of_year = month_lengths(year)[..month - 1].iter().sum::<usize>() + day;
        let years = year - 1;
        // The first day of the year 1 was a Monday.
        let days = 365 * years + years / 4 - years / 100 + years / 400 + day_of_year - 1;
        let weekday = WEEKDAYS.split(' ').nth(days % 7).unwrap_or_default();
        let month_name = MONTHS.split(' ').nth(month - 1).unwrap_or_default();
        let mut text = String::new();
        let mut rest = pattern.chars().peekable();
        while let Some(c) = rest.next() {
            if c != '%' {
                text.push(c);
                continue;
            }
            let is_padded = rest.next_if_eq(&'-').is_none();
            let number = |value: usize, width: usize| match is_padded {
                true => format!("{value:0width$}"),
                false => value.to_string(),
            };
            text += &match rest.next().unwrap_or('%') {
                'Y' => number(year, 4),
                'y' => number(year % 100, 2),
                'm' => number(month, 2),
                'd' => number(day, 2),
                'e' => format!("{day:2}"),
                'j' => number(day_of_year, 3),
                'B' => month_name.into(),
                'b' | 'h' => month_name[..3].into(),
                'A' => weekday.into(),
                'a' => weekday[..3].into(),
                'H' | 'M' | 'S' => number(0, 2),
                'I' => "12".into(),
                'p' => "AM".into(),
                'F' => self.format("%Y-%m-%d")?,
                'D' | 'x' => self.format("%m/%d/%y")?,
                'T' | 'X' => self.format("%H:%M:%S")?,
                'c' => self.format("%a %b %e %T %Y")?,
                // Python's `now()` has no time zone.
                'z' | 'Z' => String::new(),
                '%' => "%".into(),
                other => return Err(format!("strftime_now has no %{other}")),
            };
        }
        Ok(text)
    }
}
