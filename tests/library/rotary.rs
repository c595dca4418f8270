//! Rotary embeddings in any layout.

use halfstep::ops::Rotary;
use halfstep::{record_launches, seed};

use super::*;

#[test]
fn a_rotation_is_one_launch_with_the_same_bits_in_either_layout_of_the_heads() {
    on_each_device(|device| {
        seed(1);
        let rotary = Rotary::new(4..9, 12, 100.0, device)?;
        let by_position = Tensor::randn(&[2, 5, 3, 12], device)?.transpose(1, 2)?;
        let by_head = by_position.contiguous()?;
        let rotate = |x: &Tensor| {
            let (rotated, launches) = record_launches(|| rotary.apply(x))?;
            assert_eq!(launches.len(), 1);
            rotated.to_vec::<f32>()
        };
        let rotated = rotate(&by_head)?;
        assert_eq!(rotate(&by_position)?, rotated);
        assert_eq!(rotate(&by_head.select(0, 0)?.select(0, 1)?)?, rotated[60..120]);
        Ok(())
    });
}
