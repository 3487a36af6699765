# A key and quotas for each team, and an admin key, from the Secrets attnd-tenants and attnd-admin-key.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata:
        name: attnd
      spec:
        template:
          spec:
            containers:
              - name: attnd
                env:
                  - {name: ATTND_TENANTS, value: /run/secrets/tenants/tenants.toml}
                  - {name: ATTND_ADMIN_KEY_FILE, value: /run/secrets/admin/key}
                volumeMounts: # with no subPath, or a running pod would never see a change
                  - {name: tenants, mountPath: /run/secrets/tenants, readOnly: true}
                  - {name: admin-key, mountPath: /run/secrets/admin, readOnly: true}
            volumes:
              - name: tenants
                secret:
                  secretName: attnd-tenants
                  items: [{key: tenants.toml, path: tenants.toml}]
              - name: admin-key
                secret:
                  secretName: attnd-admin-key
                  items: [{key: key, path: key}]
    target: {kind: StatefulSet, name: attnd}
