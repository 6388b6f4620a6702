# MoCo v2 (Chen et al., 2020) on ImageNet. The defaults are this recipe.
{}
