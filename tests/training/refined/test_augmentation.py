import numpy as np
from scipy import ndimage

import proposal_jax as pj
from proposal_jax.ops.boxes import box_iou
from proposal_jax.training.refined.augmentation import sample_training_image


def test_sample_training_image_crops_flips_and_mosaics_keep_boxes_aligned(shapes_dir):
    dataset = pj.read_voc(shapes_dir, "test")
    max_box_count = 0
    for seed, annotation in enumerate(dataset):
        image, boxes = sample_training_image(annotation, dataset, 192, np.random.default_rng(seed))
        max_box_count = max(max_box_count, len(boxes))
        for box in 192 * boxes:
            x0, y0, x1, y1 = np.round(box).astype(int)
            assert (image[y0:y1, x0:x1].min(axis=2) > 95).mean() > 0.75
        if len(boxes) <= 2:  # in a mosaic, objects may touch
            slices = ndimage.find_objects(ndimage.label(image.min(axis=2) > 105)[0])
            expected = np.array([[x.start, y.start, x.stop, y.stop] for y, x in slices], float)
            assert (box_iou(192 * boxes, expected).max(axis=1) > 0.8).all()
    assert max_box_count > 2
