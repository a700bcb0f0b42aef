package adapter

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
)

// settingsKey is where the chart's ConfigMap has signIn and trustedProxies. They
// are apart from the ranges, so that a mistake in one does not hold up the other.
const settingsKey = "settings.yaml"

// signInDir is where the chart mounts the Secret with the files that signIn names.
const signInDir = "/etc/berth-sign-in"

// keepSettings applies the values' settings. With prune, it also removes those that they lack.
func (k *keeper) keepSettings(ctx context.Context, object *corev1.ConfigMap) error {
	text, has := object.Data[settingsKey]
	if !has {
		return nil
	}
	file, err := config.ParseIn(signInDir, placeOf(object, settingsKey), []byte(text))
	if err != nil {
		k.warnOfValues(object, err)
		return err
	}
	change := api.Apply{Settings: file.Settings, RemoveSignIn: prunes(object)}
	if prunes(object) && change.TrustedProxies == nil {
		change.TrustedProxies = []api.Source{}
	}
	if _, err := k.admin.Apply(ctx, change); err != nil {
		return fmt.Errorf("applying signIn and trustedProxies: %w", err)
	}
	return nil
}
