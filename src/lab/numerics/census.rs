//! The observer that counts the floating-point operations of each module's products.

use std::rc::Rc;

use super::tied_head::TiedHead;
use crate::device::Timestamp;
use crate::tensor::observer::{Detail, Launch, Observer, OpForward};
use crate::{Phase, Result};

/// The matmuls of one module in a forward pass, or the products inside its attention.
pub struct Product {
    pub module: Option<u64>,
    pub is_attention: bool,
    pub flops: usize,
}

#[derive(Default)]
pub struct Census {
    /// The products, in the order in which they first ran.
    pub products: Vec<Product>,
    pub head: TiedHead,
}

impl Observer for Census {
    fn wants(&self, _: Detail) -> bool {
        true
    }

    fn on_launch(&mut self, launch: &Launch, _: &Rc<[Timestamp; 2]>) {
        let &Launch { name, phase, module, flops, .. } = launch;
        let is_attention = name.contains("attention");
        if phase != Phase::Forward || !is_attention && !name.contains("matmul") {
            return;
        }
        let mut products = self.products.iter_mut();
        match products.find(|x| x.module == module && x.is_attention == is_attention) {
            Some(product) => product.flops += flops,
            None => self.products.push(Product { module, is_attention, flops }),
        }
    }

    fn on_op(&mut self, op: &OpForward) -> Result<()> {
        self.head.follow(op);
        Ok(())
    }
}
