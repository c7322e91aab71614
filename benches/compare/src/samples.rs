//! One measure, for each rival and round.

pub struct Table {
    pub title: &'static str,
    pub decimals: usize,
    pub rows: Vec<(&'static str, Vec<f64>)>,
}

impl Table {
    pub fn new(title: &'static str, decimals: usize) -> Self {
        Self { title, decimals, rows: Vec::new() }
    }

    pub fn add(&mut self, rival: &'static str, sample: f64) {
        match self.rows.iter_mut().find(|(name, _)| *name == rival) {
            Some((_, samples)) => samples.push(sample),
            None => self.rows.push((rival, vec![sample])),
        }
    }

    pub fn median(&self, rival: &str) -> f64 {
        quantile(&self.rows.iter().find(|(name, _)| *name == rival).expect("a rival").1, 0.5)
    }

    pub fn ratio(&self, rival: &str, to: &str) -> f64 {
        self.median(rival) / self.median(to)
    }

    pub fn print(&self) {
        println!("\n{} (median, and the middle half of the rounds)", self.title);
        for (rival, samples) in &self.rows {
            let [low, median, high] = [0.25, 0.5, 0.75].map(|share| quantile(samples, share));
            println!("  {rival:<28} {median:>9.0$}   {low:.0$} to {high:.0$}", self.decimals);
        }
    }
}

pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

/// The rivals in the order for this round, so that none always follows the same one.
pub fn rotated<T>(rivals: &mut [T], round: usize) -> impl Iterator<Item = &mut T> {
    let (last, first) = rivals.split_at_mut(round % rivals.len());
    first.iter_mut().chain(last)
}
