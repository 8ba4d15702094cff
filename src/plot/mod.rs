//! SVG plots, as the program and the examples draw them.

mod axis;

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::{Error, Result};
use axis::Axis;

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

/// The panels in a row, and the size of each.
const ACROSS: usize = 3;
const PANEL: [usize; 2] = [420, 400];

type Drawn = std::result::Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// How a series is drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// A line, in the panel's next colour.
    Line,
    /// A shaded polygon, in the colour of the next line.
    Area,
    /// Grey dots.
    Dots,
    /// A thin grey line.
    Guide,
}

/// Points, and what to make of them.
#[derive(Clone, Debug)]
pub struct Series {
    /// Its name in the legend, unless that is empty.
    pub label: String,
    /// How it is drawn.
    pub mark: Mark,
    /// Those that the axes cannot show are left out.
    pub points: Vec<(f64, f64)>,
}

impl Mark {
    /// A series with this mark.
    pub fn of(self, label: &str, points: impl IntoIterator<Item = (f64, f64)>) -> Series {
        Series { label: label.into(), mark: self, points: points.into_iter().collect() }
    }
}

/// One pair of axes.
#[derive(Clone, Debug, Default)]
pub struct Panel {
    /// Above it.
    pub title: String,
    /// The names of x and y.
    pub axes: [&'static str; 2],
    /// Which of them are logarithmic.
    pub log: [bool; 2],
    /// The range of y; by default that of the points.
    pub range: Option<[f64; 2]>,
    /// From the back to the front.
    pub series: Vec<Series>,
}

/// A page of panels, three to a row.
pub fn render(heading: &str, panels: Vec<Panel>) -> Result<String> {
    let mut svg = String::new();
    let across = panels.len().clamp(1, ACROSS);
    let down = panels.len().div_ceil(ACROSS).max(1);
    let draw = |svg: &mut String| -> Drawn {
        let page = SVGBackend::with_string(
            svg,
            ((across * PANEL[0]) as u32, (down * PANEL[1] + 40) as u32),
        )
        .into_drawing_area();
        page.fill(&WHITE)?;
        let areas = page.titled(heading, ("sans-serif", 20))?.split_evenly((down, across));
        panels.into_iter().zip(&areas).try_for_each(|(panel, area)| panel.draw(area))?;
        page.present()
    };
    draw(&mut svg).map_err(|error| Error::Invalid(format!("cannot draw the plot: {error}")))?;
    Ok(svg)
}

impl Panel {
    fn draw(mut self, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Drawn {
        let shown = |value: f64, log: bool| value.is_finite() && (value > 0.0 || !log);
        self.series.iter_mut().for_each(|own| {
            own.points.retain(|&(x, y)| shown(x, self.log[0]) && shown(y, self.log[1]))
        });
        let [x, y] = [0, 1].map(|axis| {
            let values = self.series.iter().flat_map(|own| &own.points).map(|&(x, y)| [x, y][axis]);
            let least = values.clone().reduce(f64::min).unwrap_or(1.0);
            let most = values.reduce(f64::max).unwrap_or(1.0);
            let margin = if most > least { 0.04 * (most - least) } else { 1.0 };
            if self.log[axis] { least / 1.5..most * 1.5 } else { least - margin..most + margin }
        });
        let y = self.range.map_or(y, |[low, high]| low..high);
        let x = Axis { range: x, log: self.log[0] };
        let y = Axis { range: y, log: self.log[1] };
        let mut chart = ChartBuilder::on(area)
            .caption(&self.title, ("sans-serif", 18))
            .margin(14)
            .x_label_area_size(42)
            .y_label_area_size(62)
            .build_cartesian_2d(x, y)?;
        chart
            .configure_mesh()
            .x_desc(self.axes[0])
            .y_desc(self.axes[1])
            .label_style(("sans-serif", 15))
            .light_line_style(BLACK.mix(0.02))
            .bold_line_style(BLACK.mix(0.1))
            .draw()?;
        let mut lines = 0;
        let has_legend = self.series.iter().any(|own| !own.label.is_empty());
        for Series { label, mark, points } in self.series {
            let colour = if matches!(mark, Mark::Line | Mark::Area) {
                COLOURS[lines % COLOURS.len()]
            } else {
                RGBColor(90, 90, 90)
            };
            let marker = if points.len() > 20 { 0 } else { 3 };
            let drawn = match mark {
                Mark::Line => chart.draw_series(
                    LineSeries::new(points, colour.filled().stroke_width(2)).point_size(marker),
                ),
                Mark::Area => chart.draw_series([Polygon::new(points, colour.mix(0.25))]),
                Mark::Dots => chart.draw_series(
                    points.into_iter().map(|point| Circle::new(point, 2, colour.filled())),
                ),
                Mark::Guide => chart.draw_series(LineSeries::new(points, colour)),
            }?;
            if !label.is_empty() {
                drawn.label(label).legend(move |(x, y)| {
                    PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3))
                });
            }
            lines += usize::from(mark == Mark::Line);
        }
        if has_legend {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperLeft)
                .background_style(WHITE.mix(0.8))
                .label_font(("sans-serif", 15))
                .draw()?;
        }
        Ok(())
    }
}
