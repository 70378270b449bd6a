"""scikit-learn's models, untuned, and the four measures by which notebook 10 judges every model.

A table here is a DataFrame with a `client`, a `label`, and features.
"""

import numpy as np
from sklearn import metrics
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fedlib.metrics import default_metric

LOGISTIC = LogisticRegression(max_iter=1000)
POOLED = {
    "pooled logistic": LOGISTIC,
    "pooled boosting": HistGradientBoostingClassifier(early_stopping=True, random_state=0),
    "pooled forest": RandomForestClassifier(200, min_samples_leaf=3, random_state=0),
}
ALONE = "logistic, each site alone"
NAMES = (ALONE, *POOLED)
LEAST_PROBABILITY = 1e-7  # or one sure mistake would make the log loss infinite


def encoded(train, test, without):
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    words = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (words, make_column_selector(dtype_exclude="number")),
    )
    x_train = encoder.fit_transform(train.drop(columns=without))
    return x_train, encoder.transform(test.drop(columns=without))


def probabilities(name, train, test):
    """Test rows × sorted classes. A pooled model is told each row's site."""
    if name == ALONE:
        return each_site_alone(train, test)
    x_train, x_test = encoded(train, test, without=["label"])
    return clone(POOLED[name]).fit(x_train, train["label"]).predict_proba(x_test)


def each_site_alone(train, test):
    x_train, x_test = encoded(train, test, without=["label", "client"])
    classes, y = np.unique(train["label"], return_inverse=True)
    trains_on = train.groupby("client").indices
    found = np.zeros((len(test), len(classes)))
    for client, tested in test.groupby("client").indices.items():
        own = trains_on[client]
        seen = np.unique(y[own])
        fitted = 1.0
        if len(seen) > 1:
            fitted = clone(LOGISTIC).fit(x_train[own], y[own]).predict_proba(x_test[tested])
        found[np.ix_(tested, seen)] = fitted
        # One imagined row, shared among the classes, leaves a chance to those the site never saw.
        found[tested] = (len(own) * found[tested] + 1 / len(classes)) / (len(own) + 1)
    return found


def measures(train, test, found):
    """Score, AUC and AUC within a site, in points, and log loss, from the probabilities `found`.

    The score is fedlib's default metric. Where that is balanced accuracy, every model chooses a
    class by probability over prior, so that none gains by its way of deciding.
    """
    classes, y_train, counts = np.unique(train["label"], return_inverse=True, return_counts=True)
    is_balanced = default_metric(y_train) == "balanced_accuracy"
    answers = classes[(found / counts if is_balanced else found).argmax(1)]
    score = metrics.balanced_accuracy_score if is_balanced else metrics.accuracy_score
    y = classes.searchsorted(test["label"])
    sites = [rows for rows in test.groupby("client").indices.values() if len(set(y[rows])) > 1]
    within = [auc(y[rows], found[rows]) for rows in sites]
    of_the_truth = found[np.arange(len(y)), y].clip(LEAST_PROBABILITY)
    return {
        "score": 100 * score(test["label"], answers),
        "AUC": auc(y, found),
        "AUC within a site": float(np.average(within, weights=[len(rows) for rows in sites])),
        "log loss": float(-np.log(of_the_truth).mean()),
    }


def measures_of(model, train, test):
    """Those of a fedlib model, which puts the class "2" before "10", as NumPy does not."""
    return measures(train, test, model.predict_proba(test)[:, np.argsort(model.class_names)])


def auc(y, found):
    """The mean over the classes present, of each against the rest."""
    return 100 * float(np.mean([metrics.roc_auc_score(y == c, found[:, c]) for c in np.unique(y)]))
